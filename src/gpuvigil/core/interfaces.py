"""The interfaces that a platform implements: reading, restarting, isolating and storing."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.workloads import ScheduledWorkload
from gpuvigil.core.model.agent_report import AgentUnreachable, Fault, ReceivedReport
from gpuvigil.core.model.inventory import Agent, Inventory, Node
from gpuvigil.core.model.remediation import Remediation, Wait
from gpuvigil.core.model.restart_targets import Component
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.monitoring.causes import Diagnostics
from gpuvigil.core.remediation.machine import SUCCEEDED, Progress, failed
from gpuvigil.core.remediation.quarantine import IsolationState, MarkChange


class LongPoll(Struct, frozen=True):
    """Asks an agent to delay its answer for up to `wait` seconds while its sequence is `after`."""

    after: int
    wait: float


class Platform(Protocol):
    """Reads a fleet. A connection failure is returned as a value, and never raised."""

    async def inventory(self) -> Inventory: ...

    async def scrape(self, node: Node) -> Page | Failure: ...

    async def collect_diagnostics(self, node: Node) -> Diagnostics | None:
        """Ask the hostengine and the logs why an exporter has no metrics. None if we cannot."""

    async def fetch_report(
        self, node: Node, agent: Agent, long_poll: LongPoll | None = None
    ) -> ReceivedReport | AgentUnreachable: ...


class Restarter(Platform, Protocol):
    def remember(self, machines: Mapping[str, str]) -> None:
        """Keep these nodes in the inventory, even if nothing else says that they have GPUs."""

    async def memory(self) -> Mapping[str, float]:
        """Return each exporter's memory use in bytes, by node, where it is known."""

    async def recheck(self, node: Node) -> Node | None:
        """Read the node again, without a cache. None if it is gone. Raises PlatformError."""

    async def evidence(self, node: Node) -> dict[str, str]:
        """Return the logs and status that a restart would delete, by title."""

    async def restart(self, node: Node, component: Component) -> bool:
        """Restart a component. Return False if it was already replaced. Raises PlatformError."""


class Isolator(Protocol):
    """Keeps new work off GPUs. Methods raise PlatformError."""

    async def isolation_state(self) -> IsolationState:
        """Return the nodes and our marks. It is called often, so it should use a cache."""

    def marks(self) -> Mapping[str, Sequence[str]]:
        """Describe our marks on each node, as of the last `isolation_state`."""

    def holds_whole(self, node: str) -> bool:
        """Return whether our mark keeps work off all of the node's GPUs, as of that time too."""
        return node in self.marks()

    def reconcile(
        self, node: str, faults: Sequence[Fault], whole: bool = False
    ) -> AsyncIterator[MarkChange]:
        """Make our marks on the node match these faults. If they match, send no request.

        With `whole`, the marks must keep all work off the node.
        """

    async def restore(self, node: str, faults: Sequence[Fault]) -> bool:
        """Write our mark again where the scheduler overwrote it. Return False if too early."""
        return False


class Remediator(Protocol):
    """Takes the steps of a remediation. Each method is polled, and may raise PlatformError.

    `is_first` is true for at most one call of a step, even after a crash. A request that cannot be
    repeated safely is sent only then.
    """

    async def obstacle(self, node: str) -> Wait | None:
        """Read the node without a cache, and return why it must not be changed now."""

    async def host_of(self, node: str) -> str:
        """Return the value of {host} in the site's commands."""
        return node

    async def drain(self, it: Remediation, evicts_jobs: bool) -> Progress:
        """It succeeds when the node has no work, and our mark keeps new work off it."""

    async def reset(self, it: Remediation, is_first: bool) -> Progress:
        return failed("there is no --reset-command")

    async def reboot(self, it: Remediation, is_first: bool) -> Progress:
        """It never succeeds: only a new boot ID proves a reboot."""

    async def test(self, it: Remediation) -> Progress:
        """By default, the agent's checks are enough."""
        return SUCCEEDED

    async def cancel(self, it: Remediation) -> None:
        """Withdraw a reboot or a test that has not run yet."""
        return


class WorkloadSource(Protocol):
    """Knows the pods or jobs that have GPUs."""

    async def workloads_on(self, node: str, since: float) -> Sequence[ScheduledWorkload]:
        """Return those that ran at the time `since`. Raises PlatformError."""

    async def tell_owners(self, fault: Incident, scheduled: Sequence[ScheduledWorkload]) -> None:
        """Show the fault on its workloads, where the platform can. A failure is only logged."""


class StoredLedger(Struct, frozen=True):
    text: str | None
    """None if there is no ledger yet."""
    revision: str | None
    switched_off: str | None = None
    """If a person has switched all actions off, how they did it."""
    time: float | None = None
    """The time of a clock that all users of this ledger share, if there is one."""


class Store(Protocol):
    """Stores the ledger. All methods raise PlatformError."""

    async def load(self) -> StoredLedger: ...

    async def save(self, text: str, revision: str | None) -> bool:
        """Save the ledger. Return False if another process has written since `revision`."""

    async def read_document(self, name: str) -> bytes | None:
        """Read a file that is stored beside the ledger. None if there is none."""

    async def write_document(self, name: str, data: bytes) -> None: ...

    async def has_fleet(self, name: str) -> bool:
        """Return whether the fleet of that name has a ledger in the same place."""


class LeaderElection(Protocol):
    """Elects one leader among several watches. Only the leader acts."""

    @property
    def held(self) -> bool: ...

    async def keep(self) -> None:
        """Acquire the lease when it is free and renew it. Release it when cancelled."""
