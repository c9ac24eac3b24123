"""The real watch and repair controller on simulated hosts and a virtual clock, with defaults."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

from msgspec.structs import replace

from gpuvigil.config.fleet import Config
from gpuvigil.controllers.release import release
from gpuvigil.controllers.repair import RepairController
from gpuvigil.controllers.repair_runner import RepairRunner
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import State, Unavailability
from gpuvigil.core.model.restart_targets import Refusal, Role, SkipReason
from gpuvigil.core.model.scrape import Gpu, Page
from gpuvigil.core.monitoring.causes import Diagnostics, HostengineStatus
from gpuvigil.core.remediation.budget import Budget
from gpuvigil.core.remediation.repair_steps import RepairTimeouts
from gpuvigil.fleet.watch import Watch
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.platform import MemoryStore, SimPlatform
from gpuvigil.storage.ledger_client import LedgerClient, steady_clock
from gpuvigil.storage.ledger_json import read_ledger

GPUS = 2


def now():
    return asyncio.get_running_loop().time()


@dataclass
class Date:
    """A machine's date, which can be set."""

    shift: float = 0.0

    def __call__(self):
        return now() + self.shift


@dataclass
class Store(MemoryStore):
    """Like the API server, it has a clock. It keeps each version, as a backup would."""

    is_full: bool = False
    versions: list = field(default_factory=lambda: [None])

    async def load(self):
        return replace(await super().load(), time=now())

    async def save(self, text, revision):
        if self.is_full:
            raise PlatformError("no space left on device")
        if saved := await super().save(text, revision):
            self.versions.append(text)
        return saved

    def restore(self, text):
        self.text, self.writes = text, self.writes + 1


async def release_at(date, store, isolator, node, gpu=None):
    """Run `gpuvigil release` on a machine that has this date, and no shared clock."""

    async def load():
        return replace(await store.load(), time=None)

    ledger_client = LedgerClient(SimpleNamespace(load=load, save=store.save), lambda: date)
    await release(ledger_client, isolator, node, gpu, lambda _: None)


@dataclass
class Deletion:
    time: float
    node: str
    role: Role


class Fleet(SimPlatform):
    """Pods take 30 s to stop and 30 s to start. Each call to the platform or the store takes a
    moment before and after its effect, so that a crash can fall on either side, and may fail."""

    def __init__(self, size=1, seed=0, error_rate=0.0):
        names = [f"n{number}" for number in range(size)]
        hosts = [SimHost(name, gpus_of(name, GPUS), 30) for name in names]
        super().__init__(hosts, None, GPUS, stop_time=30, start_time=30, grace=120)
        for host in hosts:
            host.boot()
        self.random, self.error_rate = random.Random(seed), error_rate
        self.store, self.events, self.deletions = Store(), [], []
        self.date = Date()
        self.answers, self.used, self.changes = {}, {}, {}
        """By node: a failure in place of the page; memory as a function of age; Node fields."""
        self.hands_off, self.paused = set(), set()
        self.before_deletion = lambda node, role: None

    @property
    def ledger(self):
        return read_ledger(self.store.text)

    def deleted(self, node=None):
        return [str(it.role) for it in self.deletions if node in (None, it.node)]

    def said(self, kind):
        return [event for event in self.events if event.event == kind]

    def node(self, host):
        node = replace(super().node(host), **self.changes.get(host.name, {}))
        blocker = None if host.driver_up else Refusal(SkipReason.DRIVER, "the driver is down")
        if host.name in self.hands_off:
            blocker = Refusal(SkipReason.HANDS_OFF, "hands off")
        if host.name in self.paused:
            node = replace(
                node, source=None, unavailable=Unavailability(State.PAUSED, "an upgrade")
            )
        version = getattr(host, "version", "1")
        restart_targets = replace(
            node.restart_targets, blocker=blocker, memory_limit=512 << 20, version=version
        )
        return replace(node, restart_targets=restart_targets)

    async def scrape(self, node):
        if failure := self.answers.get(node.name):
            return failure
        collection = int(now() / self.by_name[node.name].exporter.interval)
        return Page(
            {
                gpu.uuid: Gpu(gpu.uuid, str(gpu.index), gpu.model, "", gpu.read(collection), {})
                for gpu in self.by_name[node.name].exporter.gpus
            }
        )

    async def collect_diagnostics(self, node):
        if not self.processes[node.name, Role.HOSTENGINE].running:
            return Diagnostics(HostengineStatus(None, "it is not running"))
        gpus = len(self.by_name[node.name].hostengine.gpus or ())
        return Diagnostics(HostengineStatus(gpus, f"the hostengine lists {gpus}"))

    async def memory(self):
        starts = {name: max(0, self.processes[name, Role.EXPORTER].since) for name in self.used}
        return {name: used(now() - starts[name]) for name, used in self.used.items()}

    async def recheck(self, node):
        async with self._call():
            return await super().recheck(node)

    async def restart(self, node, unit):
        async with self._call():
            done = await super().restart(node, unit)
            if done:
                self.before_deletion(node.name, unit.role)
                self.deletions.append(Deletion(now(), node.name, unit.role))
            return done

    async def load(self):
        async with self._call():
            return await self.store.load()

    async def save(self, text, revision):
        async with self._call():
            return await self.store.save(text, revision)

    @asynccontextmanager
    async def _call(self):
        await self._hop()
        yield
        await self._hop()

    async def _hop(self):
        await asyncio.sleep(0.02)
        if self.random.random() < self.error_rate:
            raise PlatformError("the API server is away")

    def attempts(self, **options):
        ledger_client = LedgerClient(self, steady_clock(self.date, now))
        self.watch = Watch(self, Config(), self.events.append, ledger_client.clock)
        return RepairRunner(
            self.watch, self, ledger_client, self.events.append, RepairTimeouts(), **options
        )

    async def process(self, repair=True, budget=None):
        """One run of `gpuvigil watch`. Only the store outlives it."""
        attempts = self.attempts()
        self.repairer = RepairController(
            attempts, budget or Budget(), self.store if repair else None
        )
        with suppress(PlatformError):
            attempts.watch.ledger_sync.adopt(await attempts.ledger_client.read())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.repairer.run(15))
            await attempts.watch.scheduler.run()

    @asynccontextmanager
    async def watched(self, **options):
        task = asyncio.create_task(self.process(**options))
        try:
            yield
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    def codes(self, name="n0"):
        (node,) = (
            node for node in self.watch.reporter.prepare_report()().nodes if node.name == name
        )
        return [it.code for it in node.findings if it.code is not Code.MEMORY_UNKNOWN]


def freeze(gpus):
    for gpu in gpus:
        gpu.frozen = True


def deafen(host):
    host.driver_up = False
    host.boot()
    host.driver_up = True
