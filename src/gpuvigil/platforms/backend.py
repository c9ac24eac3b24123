"""What a platform gives to the commands. A part that it does not have is None."""

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http
from gpuvigil.clients.prometheus import Prometheus
from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.clients.user_command import UserCommand
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.core.health.node_condition import NodeConditions
from gpuvigil.core.interfaces import (
    Isolator,
    LeaderElection,
    Remediator,
    Restarter,
    Store,
    WorkloadSource,
)
from gpuvigil.core.model.events import Event
from gpuvigil.core.model.inventory import Node
from gpuvigil.node.agent.check_file import checked_nodes
from gpuvigil.node.state import StateFolder
from gpuvigil.platforms.command_isolator import CommandIsolator, RecordedMarks
from gpuvigil.platforms.command_remediator import CommandRemediator
from gpuvigil.platforms.plain_remediator import PlainRemediator
from gpuvigil.storage.file_store import FileStore

BackgroundTask = Callable[[], Coroutine[Any, Any, None]]


class EventPublisher(Protocol):
    """Shows the watch's events in the platform's own tools."""

    def add(self, event: Event) -> None:
        """Send the event in the background."""

    async def send(self, events: Sequence[Event]) -> None:
        """Send the events now. A failure is ignored."""


class ConditionWriter(Protocol):
    """Keeps the platform's record of each node's GPU health up to date."""

    async def run(
        self,
        node_conditions: Callable[[], Awaitable[NodeConditions | None]],
        is_off: Callable[[], bool],
        interval: float,
    ) -> None: ...


@dataclass(frozen=True)
class Clients:
    """The connections that every platform shares."""

    http: Http
    access: Access
    prometheus: Prometheus | None = None
    restart_command: RestartCommand | None = None


@dataclass(frozen=True)
class Backend:
    """An open platform, for `audit`, `watch` or `repair`."""

    platform: Restarter
    store: Store
    leader: LeaderElection
    isolator: Isolator | None = None
    """Set only with --quarantine."""
    events: EventPublisher | None = None
    conditions: ConditionWriter | None = None
    tasks: Sequence[BackgroundTask] = ()
    """A watch runs these for as long as it runs."""
    reload: Callable[[], None] | None = None
    """Reads the list of nodes again, on SIGHUP."""
    workloads: WorkloadSource | None = None
    remediator: Remediator | None = None
    """Set only with --remediate."""


@dataclass(frozen=True)
class SavedState:
    """The ledger and the marks that a watch has made, for `status` and `release`."""

    store: Store
    isolator: Isolator | None = None
    has_marks_of_nodes: bool = False
    """Nodes can mark themselves, so there may be marks that this ledger does not know."""
    own_nodes: Collection[str] = ()
    """This host, if its agent or its health check uses the same state folder."""


class BackendFactory(Protocol):
    """Each platform's `backend` module has these functions. They raise InputError."""

    def detect(self, config: Config, environ: Mapping[str, str]) -> bool:
        """Return whether the settings and this host call for this platform."""

    def open_backend(
        self, config: Config, clients: Clients
    ) -> AbstractAsyncContextManager[Backend]: ...

    def open_saved_state(self, config: Config) -> AbstractAsyncContextManager[SavedState]: ...


def backend_without_scheduler(
    platform: Restarter, config: Config, nodes: Callable[[], Mapping[str, Node]]
) -> Backend:
    """Return the backend of a platform that can quarantine only through the user's commands."""
    store, settings = FileStore(config.host.state_folder, config.platform.fleet), config.quarantine
    backend = Backend(platform, store, store)
    if (steps := config.remediation).enabled:
        if not (steps.reset_command or steps.reboot_command):
            raise InputError(
                "a plain host is remediated only with --reboot-command or --reset-command"
            )
        backend = replace(backend, remediator=CommandRemediator(PlainRemediator(store), steps))
    if not settings.enabled:
        return backend
    if not (settings.quarantine_command and settings.release_command):
        raise InputError(
            "without a scheduler such as Kubernetes or Slurm, --quarantine needs both "
            "--quarantine-command and --release-command"
        )
    timeout = config.repair.timeouts.step_timeout
    quarantine = UserCommand.parse("--quarantine-command", settings.quarantine_command, timeout)
    release = UserCommand.parse("--release-command", settings.release_command, timeout)
    return replace(backend, isolator=CommandIsolator(store, nodes, quarantine, release))


def refuse_mark_commands(config: Config, platform: str) -> None:
    """Raise InputError if commands are given to a platform that has its own marks."""
    if config.quarantine.quarantine_command or config.quarantine.release_command:
        raise InputError(
            f"--quarantine-command and --release-command are for plain hosts, not for {platform}"
        )
    if config.remediation.drain_command:
        raise InputError(f"--drain-command is for plain hosts, not for {platform}")


@asynccontextmanager
async def saved_state_without_scheduler(config: Config) -> AsyncIterator[SavedState]:
    store = existing_file_store(config)
    yield SavedState(
        store, RecordedMarks(store), own_nodes=checked_nodes(StateFolder(store.folder))
    )


def existing_file_store(config: Config) -> FileStore:
    folder = config.host.state_folder
    if not folder.is_dir():
        raise InputError(f"there is no ledger in {folder}: give the watch's --state-dir")
    return FileStore(folder, config.platform.fleet)
