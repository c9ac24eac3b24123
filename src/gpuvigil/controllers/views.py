"""What the code that acts needs from the code that watches."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from gpuvigil.core.health.fault_tracking import Cases
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.remediation.budget import Census
from gpuvigil.core.remediation.quarantine import Survey
from gpuvigil.core.remediation.repair import Situation


class Sight(Protocol):
    def census(self) -> Census: ...

    def situation(self, name: str) -> Situation | None:
        """As of the last look."""

    async def look_now(self, name: str) -> Situation | None:
        """Past every cache. None if the node is gone. Raises PlatformError."""

    def restarted(self, name: str) -> None:
        """The exporter has restarted, in a way that the platform cannot show."""

    def adopt(self, ledger: Ledger) -> None:
        """Take note of what is remembered, and of releases."""

    def note_ledger_trouble(self, trouble: str | None) -> None:
        """Why the ledger cannot be read or written. None if it can."""

    def with_knowledge(self, ledger: Ledger) -> Ledger | None:
        """The ledger with what was learnt since. None if there is nothing new."""


class Faults(Protocol):
    news: asyncio.Event
    """Set whenever a case changes."""

    def cases(self, machines: Mapping[str, str] | None = None) -> Mapping[str, Cases]:
        """Only the nodes that have any, and that are still these machines."""

    def survey(self) -> Survey:
        """What can be said without the platform's marker."""


class FaultSight(Sight, Protocol):
    @property
    def dockets(self) -> Faults: ...
