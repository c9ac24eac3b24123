"""Quarantines plain hosts by running the user's --quarantine-command and --release-command.

No scheduler holds these marks, so `marks.json` records them. It is a stored format. Each step is
recorded before its command runs, so after a crash the command runs again.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.clients.user_command import UserCommand, host_of
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.recovery import priority
from gpuvigil.core.interfaces import Isolator, Store
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.remediation.quarantine import IsolationState, MarkChange

VERSION = 1
MARKS = "marks.json"
# A slower command goes on in the background, so that it does not delay other nodes.
_WAIT = 0.5
_RETRY_AFTER = 30.0
_WAIT_FOR_THE_WATCH = 20.0


class Step(StrEnum):
    QUARANTINING = "quarantining"
    QUARANTINED = "quarantined"
    RELEASING = "releasing"


class _Mark(Struct, frozen=True):
    step: Step
    host: str
    address: str
    """The exporter's URL. It identifies the host when the list gives it another name."""
    faults: tuple[Fault, ...]
    machine: str = ""


class _Marks(Struct):
    version: int
    nodes: dict[str, _Mark]


@dataclass(frozen=True)
class _Failure:
    step: Step
    text: str
    retry_at: float


_WORDS = {
    Step.QUARANTINING: "--quarantine-command has not succeeded yet",
    Step.QUARANTINED: "--quarantine-command was run",
    Step.RELEASING: "--release-command has not succeeded yet",
}


class RecordedMarks(Isolator):
    """The marks as `status` and `release` see them. Only a watch has the commands."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._marks: dict[str, _Mark] = {}

    async def isolation_state(self) -> IsolationState:
        await self._load()
        return self._recorded()

    async def is_quarantined(self, name: str) -> bool:
        await self._load()
        return name in self._marks and self._marks[name].step is Step.QUARANTINED

    async def marked_host(self, name: str) -> str:
        """Return the host that was marked under this name. Raises PlatformError."""
        await self._load()
        if name not in self._marks:
            raise PlatformError(f"{name} is no longer quarantined")
        return self._marks[name].host

    def _recorded(self) -> IsolationState:
        marked = {name: mark.faults for name, mark in self._marks.items()}
        return IsolationState({name: it.machine for name, it in self._marks.items()}, marked=marked)

    def marks(self) -> dict[str, list[str]]:
        return {name: [_WORDS[mark.step]] for name, mark in self._marks.items()}

    async def reconcile(
        self, name: str, faults: Sequence[Fault], whole: bool = False
    ) -> AsyncIterator[MarkChange]:
        if faults or name not in self._marks:
            return
        try:
            async with asyncio.timeout(_WAIT_FOR_THE_WATCH):
                while name in self._marks:
                    await asyncio.sleep(0.2)
                    await self._load()
        except TimeoutError:
            raise PlatformError("no watch is running, or --release-command fails") from None
        yield MarkChange("unquarantine", "command", "the watch has removed the mark", None)

    async def _load(self) -> None:
        data = await self._store.read_document(MARKS)
        try:
            stored = _Marks(VERSION, {}) if data is None else msgspec.json.decode(data, type=_Marks)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PlatformError(f"{MARKS} is damaged, or from a newer release ({error})") from None
        if stored.version != VERSION:
            raise PlatformError(
                f"{MARKS} has version {stored.version}; this release reads {VERSION}"
            )
        self._marks = stored.nodes


class CommandIsolator(RecordedMarks):
    def __init__(
        self,
        store: Store,
        nodes: Callable[[], Mapping[str, Node]],
        quarantine: UserCommand,
        release: UserCommand,
    ) -> None:
        super().__init__(store)
        self._nodes = nodes
        self._commands = {Step.QUARANTINING: quarantine, Step.RELEASING: release}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, _Failure] = {}
        self._now = asyncio.get_running_loop().time

    async def isolation_state(self) -> IsolationState:
        await self._load()
        if (moved := self._under_current_names()) != self._marks and not self._running:
            await self._store_marks(moved)
        # A host that has left the list keeps its mark: that does not show that it has recovered.
        recorded = self._recorded()
        listed = {name: node.machine for name, node in self._nodes().items()}
        return replace(recorded, machines={**recorded.machines, **listed})

    async def reconcile(
        self, name: str, faults: Sequence[Fault], whole: bool = False
    ) -> AsyncIterator[MarkChange]:
        if name not in self._running and not await self._start(name, faults):
            return
        await asyncio.wait([self._running[name]], timeout=_WAIT)
        if self._running[name].done():
            yield await self._finish(name)
        elif failure := self._failures.get(name):
            raise PlatformError(failure.text)

    def _under_current_names(self) -> dict[str, _Mark]:
        """A mark stays with its address. If another host has its name, the address names it."""
        nodes = self._nodes()
        names = {_address_of(node): name for name, node in nodes.items()} if self._marks else {}
        moved = {}
        for name, mark in self._marks.items():
            if listed := names.get(mark.address):
                moved[listed] = replace(mark, machine=nodes[listed].machine)
            else:
                moved[mark.address if name in nodes else name] = mark
        return moved

    async def _start(self, name: str, faults: Sequence[Fault]) -> bool:
        """Start the command that the faults call for. Return False if none is needed."""
        mark, node = self._marks.get(name), self._nodes().get(name)
        if not (faults or mark):
            return False
        if faults and mark and mark.step is Step.QUARANTINED:
            if [it.id for it in mark.faults] != [it.id for it in faults]:
                await self._record(name, replace(mark, faults=tuple(faults)))
            return False
        step, failure = Step.QUARANTINING if faults else Step.RELEASING, self._failures.get(name)
        if failure and failure.step is step and self._now() < failure.retry_at:
            raise PlatformError(failure.text)
        if mark:
            mark = replace(mark, step=step, faults=tuple(faults) or mark.faults)
        else:
            host, address = (host_of(node), _address_of(node)) if node else (name, name)
            mark = _Mark(step, host, address, tuple(faults), node.machine if node else "")
        await self._record(name, mark)
        values = {"node": name, "host": mark.host, "reason": _reason(mark.faults)}
        self._running[name] = asyncio.create_task(self._commands[step].run(values))
        return True

    async def _finish(self, name: str) -> MarkChange:
        task, mark = self._running.pop(name), self._marks.get(name)
        if mark is None:
            raise PlatformError(f"{MARKS} was changed while a command ran")
        option = "--release-command" if mark.step is Step.RELEASING else "--quarantine-command"
        try:
            task.result()
        except PlatformError as error:
            if mark.step is Step.RELEASING and name not in self._nodes():
                # The host may be gone for ever, and its mark would use the budget for as long.
                await self._record(name, None)
                detail = f"dropped the mark of this unlisted host, though {option} failed ({error})"
                return MarkChange("unquarantine", "command", detail, max(mark.faults, key=priority))
            text = f"{option} failed, and is tried again: {error}"
            self._failures[name] = _Failure(mark.step, text, self._now() + _RETRY_AFTER)
            raise PlatformError(text) from None
        self._failures.pop(name, None)
        is_release = mark.step is Step.RELEASING
        await self._record(name, None if is_release else replace(mark, step=Step.QUARANTINED))
        action = "unquarantine" if is_release else "quarantine"
        return MarkChange(action, "command", f"ran {option}", max(mark.faults, key=priority))

    async def _record(self, name: str, mark: _Mark | None) -> None:
        others = {other: it for other, it in self._marks.items() if other != name}
        await self._store_marks(others | ({name: mark} if mark else {}))

    async def _store_marks(self, marks: dict[str, _Mark]) -> None:
        self._marks = marks
        await self._store.write_document(MARKS, msgspec.json.encode(_Marks(VERSION, self._marks)))


def _address_of(node: Node) -> str:
    return node.url or node.name


def _reason(faults: Sequence[Fault]) -> str:
    """Return one word with no text from the node, since ssh passes it to a shell."""
    fault = max(faults, key=priority)
    return fault.what if fault.xid is None else f"xid-{fault.xid}"
