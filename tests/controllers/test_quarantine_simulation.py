"""Random faults, reboots, releases, crashes, date changes, failing writes and restored ledgers.

The test knows the real state of each GPU.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.ledger import DAY, HOUR
from tests.support.clock import virtual
from tests.support.quarantine import HOLD, Fleet
from tests.support.simulation import now

NODES, BUDGET = 8, 4
SHIFTS = [-9 * DAY, -600, 0, 600, 9 * DAY]


class World:
    def __init__(self, seed):
        self.fleet, self.dice = Fleet(NODES), random.Random(seed)
        self.broken, self.released, self.mended_at = set(), set(), {}
        self.faults, self.changes, self.wrongs = Counter(), Counter(), []
        self.was_restored, self.silent_until = False, Counter()
        self._reconcile, self.fleet.isolator.reconcile = (
            self.fleet.isolator.reconcile,
            self.reconcile,
        )

    async def reconcile(self, node, faults, _whole=False):
        if self.dice.random() < 0.02:
            raise PlatformError("the API server is away")
        async for change in self._reconcile(node, faults):
            gpu = node, change.fault.pci
            well_for = 0 if gpu in self.broken else now() - self.mended_at[gpu]
            if change.is_removal:
                rules = {"lifted only on proof": well_for >= HOLD or gpu in self.released}
            else:
                # Without an agent's report, the ledger counts.
                unsure = node in self.fleet.silent or now() < self.silent_until[node]
                rules = {
                    "no healthy GPU is marked": well_for < 2 * HOLD or unsure,
                    "the budget": len(self.fleet.marked()) <= BUDGET or self.was_restored,
                }
            self.wrongs += ((now(), gpu, rule) for rule, held in rules.items() if not held)
            self.changes[change.action] += 1
            yield change

    async def fault(self, node):
        index = self.dice.randrange(2)
        gpu = node, self.fleet.by_name[node].gpus[index].pci
        # Only a person ends a third quarantine, and an unreachable agent cannot stop a removal.
        if self.faults[gpu] < 2 and node not in self.fleet.silent:
            self.faults[gpu] += 1
            self.broken.add(gpu)
            self.released.discard(gpu)
            self.fleet.xid(self.dice.choice([48, 79, 119]), node, index)

    async def reboot(self, node):
        for gpu in [it for it in self.broken if it[0] == node]:
            self.broken.remove(gpu)
            self.mended_at[gpu] = now()
        self.fleet.agents[node].reboot()

    async def release(self, node):
        if not self.fleet.store.is_full:
            self.released |= {gpu for gpu in self.faults if gpu[0] == node}
            with suppress(PlatformError):
                await self.fleet.release(node, ahead=self.dice.choice(SHIFTS))

    async def silence(self, node):
        self.fleet.silent ^= {node}
        self.silent_until[node] = now() + 60

    async def set_dates(self, node):
        self.fleet.date.shift, self.fleet.agents[node].tracker.epoch = self.dice.choices(
            SHIFTS, k=2
        )

    async def fill_the_disk(self, _):
        self.fleet.store.is_full = self.dice.random() < 0.4

    async def restore(self, _):
        self.was_restored = True
        self.fleet.store.restore(self.dice.choice(self.fleet.store.versions))

    async def crash_now_and_then(self):
        while True:
            async with self.fleet.watched(percent=100 * BUDGET / NODES):
                await asyncio.sleep(self.dice.uniform(0, 1200))
            await asyncio.sleep(self.dice.uniform(0, 60))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(it, marks=pytest.mark.slow) for it in range(1, 3))]
)
@virtual
async def test_no_mark_is_lifted_without_proof_or_placed_without_cause(seed):
    world = World(seed)
    fleet, dice = world.fleet, world.dice
    weights = {world.fault: 4, world.reboot: 5, world.release: 1, world.silence: 1}
    weights |= {world.set_dates: 3, world.fill_the_disk: 2, world.restore: 2 * (seed > 0)}
    watches = asyncio.create_task(world.crash_now_and_then())
    for step in dice.choices([*weights], [*weights.values()], k=120):
        await asyncio.sleep(dice.uniform(1, 120))
        await step(dice.choice([*fleet.by_name]))

    fleet.store.is_full = False
    for node in fleet.silent.copy():
        await world.silence(node)
    await asyncio.sleep(HOUR / 2)
    waiting = {node for node, _ in world.broken - world.released} - {*fleet.marked()}
    assert not waiting or len(fleet.marked()) >= BUDGET
    assert not watches.done(), watches.exception()
    watches.cancel()
    await asyncio.wait([watches])
    async with fleet.watched():
        for node in fleet.by_name:
            await world.reboot(node)
        await asyncio.sleep(2 * HOLD)
    assert (world.wrongs, fleet.marked()) == ([], [])
    assert min(world.changes["taint"], world.changes["untaint"]) > 3
