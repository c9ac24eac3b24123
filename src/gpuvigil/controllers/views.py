"""What the code that acts needs from the code that watches."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from gpuvigil.core.health.fault_tracking import TrackedFaults
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.remediation.budget import FleetCounts
from gpuvigil.core.remediation.quarantine import IsolationState
from gpuvigil.core.remediation.repair import RepairContext


class FleetView(Protocol):
    def fleet_counts(self) -> FleetCounts: ...

    def context(self, name: str) -> RepairContext | None:
        """As of the last look."""

    async def check_now(self, name: str) -> RepairContext | None:
        """Past every cache. None if the node is gone. Raises PlatformError."""

    def restarted(self, name: str) -> None:
        """The exporter has restarted, in a way that the platform cannot show."""

    def adopt(self, ledger: Ledger) -> None:
        """Take note of what is remembered, and of releases."""

    def note_ledger_trouble(self, trouble: str | None) -> None:
        """Why the ledger cannot be read or written. None if it can."""

    def with_knowledge(self, ledger: Ledger) -> Ledger | None:
        """The ledger with what was learnt since. None if there is nothing new."""


class FaultSource(Protocol):
    news: asyncio.Event
    """Set whenever a case changes."""

    def tracked_faults(
        self, machines: Mapping[str, str] | None = None
    ) -> Mapping[str, TrackedFaults]:
        """Only the nodes that have any, and that are still these machines."""

    def isolation_state(self) -> IsolationState:
        """What can be said without the platform's marker."""


class FaultView(FleetView, Protocol):
    @property
    def fleet_faults(self) -> FaultSource: ...
