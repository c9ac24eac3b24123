"""What a platform does for the code that looks at a fleet, and for the code that repairs it."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from gpuvigil.core.model.agent_report import AgentUnreachable, Fault, ReceivedReport
from gpuvigil.core.model.inventory import Agent, Inventory, Node
from gpuvigil.core.model.restart_targets import Component
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.monitoring.causes import Diagnostics
from gpuvigil.core.remediation.quarantine import IsolationState, MarkChange


class LongPoll(Struct, frozen=True):
    """Asks an agent to hold its answer for `wait` seconds, unless its sequence is not `after`."""

    after: int
    wait: float


class Platform(Protocol):
    """Trouble in reaching something is a value, never an exception."""

    async def inventory(self) -> Inventory: ...

    async def scrape(self, node: Node) -> Page | Failure: ...

    async def collect_diagnostics(self, node: Node) -> Diagnostics | None:
        """Ask behind a dark exporter. None where there is nobody to ask."""

    async def fetch_report(
        self, node: Node, agent: Agent, long_poll: LongPoll | None = None
    ) -> ReceivedReport | AgentUnreachable: ...


class Restarter(Platform, Protocol):
    def remember(self, machines: Mapping[str, str]) -> None:
        """Keep these nodes in the inventory, even if nothing else says that they have GPUs."""

    async def memory(self) -> Mapping[str, float]:
        """The exporters' memory in bytes, by node, as far as it is known."""

    async def recheck(self, node: Node) -> Node | None:
        """The node as it is now, past any cache. None if it is gone. Raises PlatformError."""

    async def evidence(self, node: Node) -> dict[str, str]:
        """Texts by title: whatever a restart would wipe."""

    async def restart(self, node: Node, component: Component) -> bool:
        """False if the unit had been replaced already. Raises PlatformError."""


class Isolator(Protocol):
    """Keeps new work off GPUs. Methods raise PlatformError."""

    async def isolation_state(self) -> IsolationState:
        """It is called for each piece of news, so it should come from a cache."""

    def marks(self) -> Mapping[str, Sequence[str]]:
        """Ours, in words, by node, as of the last survey."""

    def reconcile(self, node: str, faults: Sequence[Fault]) -> AsyncIterator[MarkChange]:
        """Make our marks on the node match these faults. If they do, that costs no request."""

    async def restore(self, node: str, faults: Sequence[Fault]) -> bool:
        """Write our mark again on a node of `Survey.overwritten`. False if it is too early."""
        return False


class StoredLedger(Struct, frozen=True):
    text: str | None
    """None if there is no ledger yet."""
    revision: str | None
    switched_off: str | None = None
    """How a person has stopped all actions, if so."""
    time: float | None = None
    """By a clock that all who use this ledger share, if there is one."""


class Store(Protocol):
    """Where the ledger lives. Both methods raise PlatformError."""

    async def load(self) -> StoredLedger: ...

    async def save(self, text: str, revision: str | None) -> bool:
        """False if someone else has written since that revision."""


class LeaderElection(Protocol):
    """Of several watchers, only the one that holds this acts."""

    @property
    def held(self) -> bool: ...

    async def keep(self) -> None:
        """Take it when it is free and keep it, until cancelled; then give it up."""
