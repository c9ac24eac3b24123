"""Random faults, crashes, API errors, full disks and date changes, against the known real state."""

import asyncio
from collections import Counter

import pytest

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.ledger import DAY, HOUR
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.core.model.scrape import GPU_UTIL, ROW_REMAP_FAILURE, Failure
from gpuvigil.storage.ledger_json import unpack_evidence
from tests.support.clock import virtual
from tests.support.simulation import Fleet, deafen, freeze

NODES = 24
BOTH = ["hostengine", "exporter"]


async def deaf(fleet, host):
    deafen(host)
    host.driver_up = False
    await asyncio.sleep(fleet.random.uniform(0, 600))
    host.driver_up = True


async def stale(_, host):
    host.exporter.gpus = []


async def frozen(_, host):
    freeze(host.exporter.gpus)


async def frozen_engine(_, host):
    freeze(host.exporter.gpus + host.hostengine.gpus)


async def lost_field(_, host):
    host.exporter.gpus[0].lost_fields = {GPU_UTIL}


async def incurable(_, host):
    freeze(host.gpus + host.hostengine.gpus + host.exporter.gpus)


async def dead_gpu(_, host):
    freeze([host.gpus[0], host.hostengine.gpus[0], host.exporter.gpus[0]])


async def hands_off(fleet, host):
    fleet.hands_off.add(host.name)
    deafen(host)


async def paused(fleet, host):
    fleet.paused.add(host.name)
    deafen(host)
    await asyncio.sleep(900)
    host.boot()
    fleet.paused.remove(host.name)


async def worn(_, host):
    host.exporter.gpus[0].overrides = ((ROW_REMAP_FAILURE, 1),)
    freeze(host.exporter.gpus)


async def locked(fleet, host):
    fleet.answers[host.name] = Failure.of_status(401)


async def hiccups(fleet, host):
    for _ in range(20):
        fleet.answers[host.name] = Failure(Code.EXPORTER_DOWN, "refused")
        await asyncio.sleep(fleet.random.uniform(1, 14))
        del fleet.answers[host.name]
        await asyncio.sleep(fleet.random.uniform(31, 200))


CURES = {
    deaf: BOTH,
    stale: ["exporter"],
    frozen: ["exporter"],
    lost_field: ["exporter"],
    frozen_engine: ["exporter", *BOTH],
    paused: [],
    hiccups: [],
}
STAYS = {incurable: ["exporter", *BOTH], dead_gpu: [], hands_off: [], worn: [], locked: []}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(it, marks=pytest.mark.slow) for it in range(1, 4))]
)
@virtual
async def test_no_safety_rule_is_broken_and_every_curable_fault_is_cured(seed):
    fleet = Fleet(NODES, seed, error_rate=0.03)
    dice = fleet.random
    faults = [*dice.choices([*CURES], k=9), *dice.sample([*STAYS], 2)]
    truth = dict(zip(dice.sample(fleet.hosts, len(faults)), faults, strict=True))
    wrongs = []

    def judge(name, role):
        host, attempts = fleet.by_name[name], fleet.ledger.open_attempts
        rules = {
            "recorded first, and one at a time": [it.node for it in attempts] == [name],
            "evidence first": all(unpack_evidence(it.evidence) for it in attempts),
            "the driver is up": host.driver_up,
            "the hostengine is well first": role is Role.HOSTENGINE or host.hostengine.gpus,
        }
        wrongs.extend((name, rule) for rule, held in rules.items() if not held)

    async def inject(host, fault, delay):
        await asyncio.sleep(delay)
        await fault(fleet, host)

    async def live_and_crash():
        while True:
            async with fleet.watched():
                lifetime = dice.uniform(5, 1500)
                crash = asyncio.Event()

                def crash_at_a_deletion(*args, crash=crash):
                    judge(*args)
                    if dice.random() < 0.3:
                        crash.set()

                fleet.before_deletion = crash_at_a_deletion
                timer = asyncio.get_running_loop().call_later(lifetime, crash.set)
                await crash.wait()
                timer.cancel()
            await asyncio.sleep(dice.uniform(0, 60))

    async def upset():
        for _ in range(12):
            await asyncio.sleep(dice.uniform(0, 600))
            fleet.date.shift = dice.choice([-9 * DAY, -600, 600, 2 * DAY, 9 * DAY])
            fleet.store.is_full = dice.random() < 0.4
            await asyncio.sleep(dice.uniform(0, 200))
            fleet.store.is_full = False

    chaos = asyncio.create_task(live_and_crash())
    await asyncio.gather(upset(), *(inject(*it, dice.uniform(0, 2 * HOUR)) for it in truth.items()))
    await asyncio.sleep(HOUR)
    assert not chaos.done(), chaos.exception()
    chaos.cancel()
    fleet.error_rate, fleet.before_deletion = 0, judge
    async with fleet.watched():
        await asyncio.sleep(HOUR / 2)

    assert wrongs == []
    assert max(Counter(attempt.node for attempt in fleet.ledger.attempts).values()) <= 2
    for host in fleet.hosts:
        fault = truth.get(host)
        assert fleet.deleted(host.name) == (CURES | STAYS).get(fault, []), fault
        assert bool(fleet.codes(host.name)) == (fault in STAYS), fault
