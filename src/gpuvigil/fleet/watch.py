"""The audit, for ever: every node is looked at once an interval, each at its own moment."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core import leak, scraped
from gpuvigil.core.budget import Census
from gpuvigil.core.causes import Testimony, excuse_start, explain, needs_testimony
from gpuvigil.core.diagnosis import Diagnosis, diagnose
from gpuvigil.core.events import Emit, changes
from gpuvigil.core.findings import Code, Finding
from gpuvigil.core.history import History, after_restart, observe
from gpuvigil.core.inventory import Inventory, Node, State
from gpuvigil.core.ledger import Count, Ledger, remembered
from gpuvigil.core.platform import Restarter
from gpuvigil.core.policy import Policy
from gpuvigil.core.repair import Situation, curable_finding
from gpuvigil.core.report import Demands, Report, conclude
from gpuvigil.core.scrape import Page, Scrape
from gpuvigil.core.steady import Steady, steadied
from gpuvigil.fleet.audit import DEFAULT_CONCURRENCY, Storage, request_slots

# Memory and Prometheus are asked once in this many sweeps: by default once a minute.
_SLOW_SWEEPS = 4
# Waking up costs more than a look does, so nodes are started a few at a time.
_BATCHES = 50
_STARTING = Finding(Code.UNDECIDED, "the watch has only just started", "Wait for a sweep.")


class Settings(Struct, frozen=True):
    interval: float = 15.0
    grace: float = 120.0
    only: Sequence[str] = ()
    memory_ceiling: float | None = None
    concurrency: int = DEFAULT_CONCURRENCY
    demands: Demands = Demands()


@dataclass(slots=True)
class _Followed:
    node: Node
    listed_at: float
    history: History = field(default_factory=History)
    memory: leak.Samples = ()
    memory_finding: Finding | None = None
    situation: Situation | None = None
    steady: Steady | None = None
    most_exported: int = 0
    look: asyncio.Task[None] | None = None


class Watch:
    """`clock` tells the time of day. All waiting goes by the loop's own time."""

    def __init__(
        self,
        platform: Restarter,
        policy: Policy,
        settings: Settings,
        emit: Emit,
        clock: Callable[[], float],
        storage: Storage | None = None,
    ) -> None:
        self.sweeps = 0
        self.last_sweep: float | None = None
        self._platform = platform
        self._policy = policy
        self._settings = settings
        self._emit = emit
        self._clock = clock
        self._storage = storage
        self._now = asyncio.get_running_loop().time
        self._slots = request_slots(settings.concurrency)
        self._inventory = Inventory("unknown", "nothing yet", (), (_STARTING,))
        self._followed: dict[str, _Followed] = {}
        self._failing: set[str] = set()
        self._included = 0
        self._ledger = Ledger()
        self._stored: scraped.Stored | Finding | None = None
        self._fleet_findings: tuple[Finding, ...] = ()
        self._swept_at = self._now()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._ask_now_and_then())
            while True:
                await self._sweep(tasks)

    @property
    def is_alive(self) -> bool:
        """Whether sweeps still come to an end. One where every exporter hangs takes long."""
        rounds = 1 + len(self._followed) / self._settings.concurrency
        allowed = 3 * self._settings.interval + 6 * rounds * self._policy.timeout
        return self._now() - self._swept_at < allowed

    def report(self) -> Report:
        inventory = self._inventory
        if isinstance(self._stored, Finding):
            inventory = replace(inventory, findings=(*inventory.findings, self._stored))
        shown = [
            it.steady.shown if it.steady else diagnose(it.node, it.history, self._policy)
            for it in self._followed.values()
        ]
        time = datetime.fromtimestamp(self._clock(), UTC)
        return conclude(inventory, shown, self._settings.demands, time)

    async def take_inventory(self) -> Inventory:
        listed_at, inventory, only = (
            self._now(),
            await self._platform.inventory(),
            self._settings.only,
        )
        nodes = {node.name: node for node in inventory.nodes if not only or node.name in only}
        self._inventory = replace(inventory, nodes=())
        for name in self._followed.keys() - nodes.keys():
            self._forget(name)
        for name, node in nodes.items():
            self._update(
                self._followed.setdefault(name, _Followed(node, listed_at)), node, listed_at
            )
        absences = (node.absence for node in nodes.values())
        self._included = sum(not (it and it.state is State.EXCLUDED) for it in absences)
        return inventory

    def census(self) -> Census:
        return Census(self._included, self._failing)

    def situation(self, name: str) -> Situation | None:
        return self._followed[name].situation if name in self._followed else None

    async def look_now(self, name: str) -> Situation | None:
        followed, listed_at = self._followed.get(name), self._now()
        node = await self._platform.recheck(followed.node) if followed else None
        if not followed or not node:
            return None
        # One node alone has no peers to be compared with.
        self._update(followed, replace(node, higher_claim=followed.node.higher_claim), listed_at)
        await self._look(followed, thorough=True)
        return followed.situation

    def restarted(self, name: str) -> None:
        if followed := self._followed.get(name):
            self._start_over(followed, new_version=False)

    def adopt(self, ledger: Ledger) -> None:
        for name, time in ledger.released.items():
            if self._ledger.released.get(name) != time and (followed := self._followed.get(name)):
                followed.history, followed.most_exported = History(), 0
        self._ledger = ledger
        self._platform.remember({name: count.machine for name, count in ledger.counts.items()})

    def with_counts(self, ledger: Ledger) -> Ledger | None:
        self.adopt(ledger)
        counts = dict(ledger.counts)
        # The first sweeps may have begun before the platform knew which nodes to remember.
        if self.sweeps > 1 and not self._inventory.findings and not self._settings.only:
            counts = {name: count for name, count in counts.items() if name in self._followed}
        for name, followed in self._followed.items():
            known, machine = counts.get(name), followed.node.machine
            before = known.gpus if known and known.machine == machine else 0
            if followed.most_exported > before:
                counts[name] = Count(machine, followed.most_exported)
        return replace(ledger, counts=counts) if counts != ledger.counts else None

    async def _sweep(self, tasks: asyncio.TaskGroup) -> None:
        began, interval = self._now(), self._settings.interval
        await self.take_inventory()
        looks, fleet = [], list(self._followed.values())
        for position, followed in enumerate(fleet):
            early = began + interval * position / len(fleet) - self._now()
            if early > interval / _BATCHES:
                await asyncio.sleep(early)
            # A node that hangs holds up neither the others nor the next sweep.
            if followed.look is None or followed.look.done():
                followed.look = tasks.create_task(self._look(followed))
            looks.append(followed.look)
        tasks.create_task(self._finish(looks))
        await asyncio.sleep(began + interval - self._now())

    async def _finish(self, looks: list[asyncio.Task[None]]) -> None:
        if looks:
            await asyncio.wait(looks)
        self.sweeps += 1
        self.last_sweep, self._swept_at = self._clock(), self._now()
        if self._settings.demands.expect_total or not self._included:
            findings = self.report().findings
        else:
            stored = (self._stored,) if isinstance(self._stored, Finding) else ()
            findings = (*self._inventory.findings, *stored)
        for event in changes(None, self._fleet_findings, findings):
            self._emit(event)
        self._fleet_findings = findings

    async def _ask_now_and_then(self) -> None:
        await asyncio.sleep(self._settings.interval)
        while True:
            used = await self._platform.memory()
            for name, followed in self._followed.items():
                page = None if followed.history.dark else followed.history.page
                self._weigh(followed, used.get(name) or (page.resident_bytes if page else None))
            if self._storage:
                latest = (it.situation.diagnosis for it in self._followed.values() if it.situation)
                self._stored = await self._storage(scraped.exported_uuids(latest))
            await asyncio.sleep(_SLOW_SWEEPS * self._settings.interval)

    def _weigh(self, followed: _Followed, used: float | None) -> None:
        node, interval = followed.node, self._settings.interval
        if used:
            followed.memory = leak.with_sample(followed.memory, self._now(), used, interval)
        ceiling = self._settings.memory_ceiling or node.controls.memory_limit
        followed.memory_finding = leak.leak_finding(node, followed.memory, ceiling, interval)

    def _update(self, followed: _Followed, node: Node, listed_at: float) -> None:
        if listed_at < followed.listed_at:
            return
        old = followed.node
        followed.node, followed.listed_at = remembered(node, self._ledger), listed_at
        if node.machine != old.machine:
            followed.history, followed.most_exported = History(), 0
        before, now = old.controls, node.controls
        if not now.version:
            # Between two pods there is no version, and the next pod's is compared with the last.
            followed.node = replace(followed.node, controls=replace(now, version=before.version))
        new_version = bool(now.version and before.version) and now.version != before.version
        if new_version or now.run != before.run or node.source != old.source:
            self._start_over(followed, new_version)

    def _start_over(self, followed: _Followed, new_version: bool) -> None:
        followed.history = after_restart(followed.history, new_version)
        followed.memory, followed.memory_finding = (), None

    def _forget(self, name: str) -> None:
        followed = self._followed.pop(name)
        self._failing.discard(name)
        for event in changes(name, followed.steady.shown.findings if followed.steady else (), ()):
            self._emit(event)

    async def _look(self, followed: _Followed, thorough: bool = False) -> None:
        """`thorough` asks the hostengine whatever the exporter shows."""
        node, policy = followed.node, self._policy
        if node.source:
            async with self._slots:
                started = self._now()
                result = await self._platform.scrape(node)
            # An answer of the old exporter must not speak for the new one.
            if followed.node.controls.run == node.controls.run:
                scrape = Scrape(started, self._now(), result)
                followed.history = observe(followed.history, scrape, node, policy)
                if isinstance(result, Page) and not node.partly_hidden:
                    followed.most_exported = max(followed.most_exported, len(result.gpus))
        node = followed.node
        diagnosis = diagnose(node, followed.history, policy)
        testimony: Testimony | None = None
        if thorough or needs_testimony(diagnosis):
            async with self._slots:
                testimony = await self._platform.inquire(node)
        if (
            self._followed.get(node.name) is followed
            and followed.node.controls.run == node.controls.run
        ):
            self._conclude(followed, explain(diagnosis, testimony), testimony)

    def _conclude(
        self, followed: _Followed, diagnosis: Diagnosis, testimony: Testimony | None
    ) -> None:
        node = diagnosis.node
        if followed.memory_finding and node.source:
            diagnosis = diagnosis.with_findings(followed.memory_finding)
        if isinstance(self._stored, scraped.Stored):
            diagnosis = scraped.join(diagnosis, self._stored)
        followed.situation = Situation(diagnosis, testimony.engine if testimony else None)

        before = followed.steady.shown.findings if followed.steady else ()
        hold = 2 * max(
            self._policy.frozen_after(node), self._policy.settle, self._settings.interval
        )
        hold += self._settings.grace if node.starting else 0
        followed.steady = steadied(followed.steady, excuse_start(diagnosis), self._now(), hold)
        shown = followed.steady.shown
        if before != shown.findings:
            for event in changes(node.name, before, shown.findings):
                self._emit(event)
        if curable_finding(shown):
            self._failing.add(node.name)
        else:
            self._failing.discard(node.name)
