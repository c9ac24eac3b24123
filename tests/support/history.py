"""Histories for tests and benchmarks, and a whole watch on a simulated fleet."""

import asyncio
import random
import uuid
from contextlib import asynccontextmanager, suppress

from gpuvigil.app.watch import WatchApp
from gpuvigil.config.fleet import Config, WatchConfig
from gpuvigil.config.repair import RepairConfig
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import Action, GpuFacts, Incident, Workload
from gpuvigil.core.history.incident_log import IncidentLog
from gpuvigil.core.history.query import Question, answer
from gpuvigil.core.history.stored import VERSION, Head
from gpuvigil.core.history.timeline import MOST_CHANGES, GpuCounts, Timeline
from gpuvigil.core.model.ledger import WEEK
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.platforms.backend import Backend
from gpuvigil.sim.workloads import SimWorkloads
from gpuvigil.storage.history_json import HEAD, PARTS, load_history, packed_head, packed_part
from tests.support import quarantine
from tests.support.simulation import Store, now

HEALTHY = GpuCounts(8, 8, 0, 8, 0)


class FailingStore(Store):
    """Only the history fails."""

    refusal = ""

    async def write_document(self, name, data):
        if self.refusal and name.startswith("history"):
            raise PlatformError(self.refusal)
        await super().write_document(name, data)


class Fleet(quarantine.Fleet):
    remediator = None

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.store, self.workloads = FailingStore(), SimWorkloads(self.by_name)

    async def history(self, **question):
        return answer(await load_history(self.store, now()), Question(**question), now())

    async def incidents(self, **match):
        found = (await self.history()).incidents
        return [it for it in found if all(getattr(it, key) == match[key] for key in match)]

    @asynccontextmanager
    async def running(self, acts=True, repair=False, crash=False, settle=120, **settings):
        """With `crash`, it writes nothing as it ends."""
        config = Config(
            watch=WatchConfig(15),
            repair=RepairConfig(enabled=repair),
            quarantine=QuarantineConfig(quarantine.HOLD),
            **settings,
        )
        isolator = self.isolator if acts else None
        backend = Backend(
            self,
            self.store,
            self.store,
            isolator,
            workloads=self.workloads,
            remediator=self.remediator,
        )
        app = WatchApp(backend, config, self.events.append, clock=now)
        tasks = [asyncio.create_task(it) for it in (app.run(serve=False), self._sample())]
        await asyncio.sleep(settle)
        try:
            yield app
        finally:
            refusal, self.store.refusal = (
                self.store.refusal,
                "killed" if crash else self.store.refusal,
            )
            for task in tasks:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
            self.store.refusal = refusal


def full_history(end, incidents=10_200, nodes=2000):
    """Return the documents of a week with as many faults and changes as a history holds.

    Names and numbers are random, so that they compress no better than real ones.
    """
    dice, log, timeline = random.Random(1), IncidentLog(), Timeline([(end - WEEK, end)])
    names = [
        f"gpu-pool-{dice.getrandbits(32):08x}-{dice.getrandbits(16):04x}" for _ in range(nodes)
    ]
    for number in range(1, incidents + 1):
        start, index, pid = (
            round(end - dice.uniform(4000, WEEK), 3),
            dice.randrange(8),
            dice.getrandbits(22),
        )
        pci, gpu = f"0000:{0x18 + 16 * index:x}:00", f"GPU-{uuid.UUID(int=dice.getrandbits(128))}"
        facts = GpuFacts(
            gpu,
            str(index),
            pci,
            f"gpu-{index}",
            f"165{dice.getrandbits(32):010}",
            "NVIDIA H100 80GB HBM3",
        )
        evidence = "XID 79 (GPU has fallen off the bus): GPU has fallen off the bus."
        line = f"NVRM: Xid (PCI:{pci}): 79, pid={pid}, name=python3, GPU has fallen off the bus."
        ended, taint = (
            round(start + dice.uniform(600, 3600), 3),
            f"gpu.nvidia.com/xid on gpu-{index}",
        )
        log.put(
            Incident(
                *(dice.choice(names), "xid", "gpu", start, evidence, facts, 79),
                fault_id=f"{int(start * 1000):x}-{dice.getrandbits(32):08x}",
                detected=round(start + dice.random(), 3),
                end=ended,
                ending="recovered: the node has rebooted",
                workloads=tuple(
                    Workload(f"team-{dice.randrange(40)}/train-{dice.getrandbits(48):012x}", True)
                    for _ in range(2)
                ),
                process=f"python3 (pid {pid})",
                kernel_lines=(line,),
                actions=(
                    Action(round(start + 1.1, 3), "taint", f"{taint}: {facts.name}: {evidence}"),
                    Action(ended, "untaint", f"{taint}: the node has rebooted"),
                ),
                number=number,
            )
        )
    for name in names:
        timeline.note(name, HEALTHY, "", end - WEEK)
    for change in range(MOST_CHANGES // 2):
        name, time = dice.choice(names), round(end - WEEK * (1 - 2 * change / MOST_CHANGES), 3)
        timeline.note(name, GpuCounts(8, 7, 1, 7, 1), "", time)
        timeline.note(name, HEALTHY, "", time + 20)
    head = Head(VERSION, end, end - WEEK, end - WEEK, None, (0, 1, 2, 3), timeline)
    return {HEAD: packed_head(head)} | {it: packed_part(log, at) for at, it in enumerate(PARTS)}
