from asyncio import sleep, wait_for
from contextlib import suppress

import pytest

from gpuvigil.config.fleet import Config, ScrapeConfig
from gpuvigil.controllers.manual_repair import repair_now
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.ledger import DAY, HOUR, with_release
from gpuvigil.core.model.scrape import ENERGY, GPU_UTIL, ROW_REMAP_FAILURE, Failure
from gpuvigil.core.remediation.budget import Budget, queued
from gpuvigil.fleet.watch import Watch
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.storage.ledger_json import unpack_evidence, write_ledger
from tests.support.clock import virtual
from tests.support.simulation import Fleet, deafen, freeze, now, release_at

BOTH = ["hostengine", "exporter"]


def outcomes(fleet):
    return [attempt.outcome for attempt in fleet.ledger.attempts]


def reasons(fleet):
    return [event.reason for event in fleet.events if event.reason]


def refusals(fleet):
    return {name: it.why for name, it in fleet.repairer.refusals.items()}


@pytest.mark.parametrize("phase", range(0, 30, 4))
@virtual
async def test_a_freeze_is_acted_on_in_150_seconds_and_fresh_in_5_minutes(phase):
    fleet = Fleet()
    async with fleet.watched():
        await sleep(300 + phase)
        freeze(fleet.hosts[0].exporter.gpus)
        frozen_at = now()
        await sleep(150)
        await sleep(fleet.deletions[0].time + fleet.stop_time + fleet.start_time - now())
        assert fleet.codes() == [Code.EXPORTER_FROZEN], "it is cleared only on proof"
        await sleep(600)
    assert fleet.deleted() == ["exporter"]
    assert fleet.deletions[0].time - frozen_at <= 150
    assert outcomes(fleet) == ["cured"]
    assert fleet.ledger.attempts[0].ended - frozen_at <= 300
    told = [it.action or it.event for it in fleet.events]
    assert (told[:2], sorted(told[2:])) == (["raised", "restart-exporter"], ["cleared", "cured"])


@virtual
async def test_a_deaf_hostengine_waits_for_the_driver_and_is_cured_in_order():
    fleet = Fleet()
    host = fleet.hosts[0]
    deafen(host)
    host.driver_up = False
    async with fleet.watched():
        await sleep(HOUR)
        assert (fleet.deleted(), reasons(fleet)) == ([], ["driver-not-ready"])
        host.driver_up = True
        await sleep(600)
        assert (fleet.deleted(), outcomes(fleet), fleet.codes()) == (BOTH, ["cured"], [])
    assert (
        "Cannot load NVML" in unpack_evidence(fleet.ledger.attempts[0].evidence)["hostengine log"]
    )


@virtual
async def test_a_frozen_hostengine_is_cured_by_the_second_attempt():
    fleet = Fleet()
    freeze(fleet.hosts[0].hostengine.gpus + fleet.hosts[0].exporter.gpus)
    async with fleet.watched():
        await sleep(HOUR)
    assert (fleet.deleted(), outcomes(fleet)) == (["exporter", *BOTH], ["failed", "cured"])


@virtual
async def test_a_failure_is_not_held_against_a_node_that_has_been_well_since():
    fleet = Fleet()
    host = fleet.hosts[0]
    freeze(host.hostengine.gpus + host.exporter.gpus)
    async with fleet.watched(budget=Budget(max_attempts=1)):
        await sleep(HOUR)
        assert outcomes(fleet) == ["failed"]
        host.boot()
        await sleep(600)
    await sleep(DAY)
    freeze(host.exporter.gpus)
    async with fleet.watched():
        await sleep(HOUR)
    assert (fleet.deleted(), outcomes(fleet)) == (["exporter"] * 2, ["failed", "cured"])


@virtual
async def test_a_new_watch_does_not_take_a_frozen_node_for_well():
    fleet = Fleet()
    freeze(fleet.hosts[0].hostengine.gpus + fleet.hosts[0].exporter.gpus)
    for _ in range(2):
        async with fleet.watched(budget=Budget(max_attempts=1)):
            await sleep(HOUR)
        await sleep(DAY)
    assert (fleet.deleted(), outcomes(fleet)) == (["exporter", *BOTH], ["failed", "cured"])


@virtual
async def test_the_exporter_is_spared_if_the_hostengine_stays_deaf():
    fleet = Fleet()
    fleet.hosts[0].gpus = []
    fleet.hosts[0].boot()
    async with fleet.watched():
        await sleep(HOUR)
    assert (fleet.deleted(), outcomes(fleet)) == (["hostengine"] * 2, ["failed"] * 2)
    (failure, _) = (event for event in fleet.events if event.action == "failed")
    assert "to list its GPUs" in failure.detail
    assert "by hand" in failure.detail


@virtual
async def test_an_incurable_fault_stops_at_its_budget_for_a_day():
    fleet = Fleet()
    freeze(fleet.hosts[0].gpus)
    fleet.hosts[0].boot()
    for _ in range(3):
        async with fleet.watched():
            await sleep(HOUR)
    assert fleet.deleted() == ["exporter", *BOTH]
    assert refusals(fleet) == {"n0": "node-budget"}
    await sleep(DAY)
    async with fleet.watched():
        await sleep(300)
    assert len(fleet.deleted()) > 3


@virtual
async def test_a_lost_field_gets_one_restart_only():
    fleet = Fleet(2)
    async with fleet.watched(budget=Budget(outage_percent=100.1)):
        await sleep(60)
        for gpu in fleet.hosts[0].exporter.gpus:
            gpu.lost_fields = {GPU_UTIL}
        incurable = fleet.hosts[1]
        for gpu in incurable.gpus + incurable.hostengine.gpus + incurable.exporter.gpus:
            gpu.lost_fields = {GPU_UTIL}
        await sleep(HOUR)
        assert (fleet.deleted("n0"), fleet.codes("n0")) == (["exporter"], [])
        assert (fleet.deleted("n1"), refusals(fleet)) == (
            ["exporter"],
            {"n1": "tried-once"},
        )


def one_frozen(fleet):
    freeze(fleet.hosts[0].exporter.gpus[:1])


def one_gone(fleet):
    del fleet.hosts[0].exporter.gpus[0], fleet.hosts[0].hostengine.gpus[0]


def faulty(fleet):
    fleet.hosts[0].exporter.gpus[0].overrides = ((ROW_REMAP_FAILURE, 1),)
    freeze(fleet.hosts[0].exporter.gpus)


def dark_and(change):
    return lambda fleet: (deafen(fleet.hosts[0]), change(fleet))


@pytest.mark.parametrize(
    ("arrange", "reason"),
    [
        (one_frozen, ["no-witness"]),
        (one_gone, ["no-witness"]),
        (faulty, ["faulty"]),
        (dark_and(lambda fleet: fleet.hands_off.add("n0")), ["hands-off"]),
        (dark_and(lambda fleet: fleet.paused.add("n0")), []),
        (dark_and(lambda fleet: setattr(fleet.store, "switched_off", "off")), ["switched-off"]),
        (dark_and(lambda fleet: setattr(fleet.store, "text", '{"version": 99}')), ["ledger"]),
        (dark_and(lambda fleet: setattr(fleet.store, "text", "{")), ["ledger"]),
        (dark_and(lambda fleet: setattr(fleet.store, "held", False)), []),
        (lambda fleet: fleet.answers.update(n0=Failure.of_status(401)), []),
    ],
)
@virtual
async def test_what_is_left_alone(arrange, reason):
    fleet = Fleet()
    arrange(fleet)
    before = fleet.store.text
    async with fleet.watched():
        await sleep(HOUR)
    assert (fleet.deleted(), reasons(fleet)) == ([], reason)
    assert before in (None, fleet.store.text)


@virtual
async def test_the_hostengine_is_a_witness_for_a_gpu_that_only_the_exporter_lacks():
    fleet = Fleet()
    del fleet.hosts[0].exporter.gpus[0]
    async with fleet.watched():
        await sleep(600)
    assert (fleet.deleted(), outcomes(fleet)) == (["exporter"], ["cured"])


@virtual
async def test_without_repair_the_cure_is_only_proposed():
    fleet = Fleet()
    deafen(fleet.hosts[0])
    async with fleet.watched(repair=False):
        await sleep(HOUR)
    (proposal,) = fleet.said("proposed")
    assert "restart the hostengine n0-hostengine, then the exporter" in proposal.detail
    assert (fleet.deleted(), outcomes(fleet)) == ([], [])


@pytest.mark.parametrize(
    "switch",
    [
        lambda fleet: fleet.hands_off.add("n0"),
        lambda fleet: setattr(fleet.store, "switched_off", "x"),
        lambda fleet: fleet.paused.add("n0"),
    ],
)
@virtual
async def test_a_switch_stops_a_repair_between_its_steps(switch):
    fleet = Fleet()
    deafen(fleet.hosts[0])
    fleet.before_deletion = lambda *_: switch(fleet)
    async with fleet.watched():
        await sleep(HOUR)
    assert (fleet.deleted(), outcomes(fleet)) == (["hostengine"], ["stopped"])


@pytest.mark.parametrize(("curable", "nodes_touched"), [(True, 4), (False, 1)])
@virtual
async def test_in_an_outage_one_node_goes_first(curable, nodes_touched):
    fleet = Fleet(4)
    for host in fleet.hosts:
        freeze(host.exporter.gpus + ([] if curable else host.gpus + host.hostengine.gpus))
    async with fleet.watched(budget=Budget(max_concurrent_percent=100)):
        await sleep(HOUR)
    first, *others = fleet.ledger.attempts
    assert all(attempt.started >= first.ended for attempt in others)
    assert len({deletion.node for deletion in fleet.deletions}) == nodes_touched


@virtual
async def test_in_an_outage_a_repair_that_makes_things_worse_is_the_last():
    fleet = Fleet(4)
    fleet.start_time = DAY
    for host in fleet.hosts:
        freeze(host.exporter.gpus)
    async with fleet.watched():
        await sleep(HOUR)
    assert (fleet.deleted(), set(refusals(fleet).values())) == (["exporter"], {"outage"})


@pytest.mark.parametrize("field", [ENERGY, GPU_UTIL])
@virtual
async def test_a_gpu_that_loses_a_field_as_it_dies_gets_no_restart(field):
    fleet = Fleet()
    async with fleet.watched():
        await sleep(100)
        one_frozen(fleet)
        fleet.hosts[0].exporter.gpus[0].lost_fields = {field}
        await sleep(HOUR)
    assert (fleet.deleted(), reasons(fleet)) == ([], ["no-witness"])


@pytest.mark.parametrize(("arrange", "reason"), [(one_frozen, "no-witness"), (faulty, "faulty")])
@virtual
async def test_neither_a_dark_page_nor_a_new_watch_clears_a_gpu(arrange, reason):
    fleet = Fleet()
    arrange(fleet)
    async with fleet.watched():
        await sleep(600)
        fleet.answers["n0"] = Failure(Code.EXPORTER_HUNG, "no answer")
        await sleep(600)
    async with fleet.watched():
        await sleep(600)
    assert (fleet.deleted(), refusals(fleet)) == ([], {"n0": reason})


@virtual
async def test_a_field_that_all_gpus_lost_is_still_owed_to_a_new_process():
    fleet = Fleet()
    async with fleet.watched(repair=False):
        await sleep(60)
        for gpu in fleet.hosts[0].exporter.gpus:
            gpu.lost_fields = {GPU_UTIL}
        await sleep(300)
    attempts = fleet.attempts()
    await attempts.watch.nodes.take_inventory()
    end = await repair_now(attempts, "n0", 1, lambda _: None)
    assert (end.outcome, fleet.deleted()) == ("cured", ["exporter"])


@virtual
async def test_an_exporter_that_is_always_young_is_restarting():
    fleet = Fleet()
    fleet.hosts[0].exporter.gpus = []
    process = fleet.processes["n0", "exporter"]
    async with fleet.watched():
        for process.number in range(30):
            process.since = now()
            await sleep(60)
        assert Code.EXPORTER_RESTARTING in fleet.codes()
    assert fleet.deleted() == []


@virtual
async def test_the_hourly_cap():
    fleet = Fleet(3)
    for host in fleet.hosts:
        freeze(host.exporter.gpus)
    async with fleet.watched(budget=Budget(max_per_hour=2)):
        await sleep(HOUR)
        assert (len(fleet.deleted()), [*refusals(fleet).values()]) == (2, ["hourly-budget"])
        await sleep(600)
    assert outcomes(fleet) == ["cured"] * 3


def release(fleet):
    fleet.store.text = write_ledger(with_release(fleet.ledger, ["n0"], now()), now())
    fleet.store.writes += 1


@pytest.mark.parametrize(
    "accept", [release, lambda fleet: fleet.changes["n0"].update(machine="another")]
)
@virtual
async def test_a_count_is_remembered_until_a_release_or_a_new_machine(accept):
    fleet = Fleet()
    async with fleet.watched():
        await sleep(60)
    del fleet.hosts[0].gpus[0]
    fleet.hosts[0].boot()
    fleet.changes["n0"] = {"expected": 1}
    async with fleet.watched():
        await sleep(600)
        assert fleet.codes() == [Code.GPU_MISSING]
        accept(fleet)
        await sleep(180)
        assert fleet.codes() == []
    assert fleet.ledger.counts["n0"].gpus == 1


@virtual
async def test_fields_are_learnt_afresh_with_a_new_version():
    fleet = Fleet()
    host = fleet.hosts[0]
    async with fleet.watched(repair=False):
        await sleep(60)
        for gpu in host.exporter.gpus:
            gpu.lost_fields = {GPU_UTIL}
        await sleep(120)
        assert set(fleet.codes()) == {Code.FIELD_MISSING}
        host.version = "2"
        await sleep(120)
        assert fleet.codes() == []


@virtual
async def test_findings_do_not_flap():
    fleet = Fleet()
    down = Failure(Code.EXPORTER_DOWN, "refused")
    async with fleet.watched(repair=False):
        for dark, light in [
            (0, 120),
            (30, 60),
            (15, 15),
            (30, 60),
            (120, 15),
            (120, 15),
            (120, 120),
        ]:
            fleet.answers["n0"] = down
            await sleep(dark)
            fleet.answers.clear()
            await sleep(light)
    assert [it.event for it in fleet.events if it.event != "proposed"] == ["raised", "cleared"]


MIB = 1 << 20


@pytest.mark.parametrize(
    ("used", "restarts"),
    [
        (lambda age: (100 + age / HOUR * 40 + age % 170 / 10) * MIB, 1),
        (lambda age: (480 + age % 170 / 10) * MIB, 0),
        (lambda age: min(100 + age / 2, 490) * MIB, 0),
        (lambda age: (100 if age < 4 * HOUR else 480) * MIB, 0),
    ],
    ids=["a leak", "high and flat", "warming up", "one step"],
)
@virtual
async def test_a_leak_is_restarted_before_the_ceiling(used, restarts):
    fleet = Fleet()
    fleet.used["n0"] = used
    async with fleet.watched():
        await sleep(10 * HOUR)
    assert fleet.deleted() == ["exporter"] * restarts
    assert [(it.code, it.outcome) for it in fleet.ledger.attempts] == [
        ("exporter-leaking", "cured")
    ] * restarts


@virtual
async def test_a_person_repairs_past_the_budget_but_never_beside_the_watch():
    fleet = Fleet(2)
    for host in fleet.hosts:
        deafen(host)
    async with fleet.watched(budget=Budget(max_per_hour=1)):
        await sleep(90)
        assert outcomes(fleet) == [None]
        attempts = fleet.attempts()
        await attempts.watch.nodes.take_inventory()
        end = await repair_now(attempts, "n1", 1, lambda _: None)
    by_watch, by_person = fleet.ledger.attempts
    assert (end.outcome, by_person.by, fleet.deleted("n1")) == ("cured", "person", BOTH)
    assert by_person.started >= by_watch.ended


@pytest.mark.parametrize(("force", "outcome"), [(False, "stopped"), (True, "cured")])
@virtual
async def test_a_person_can_vouch_for_a_gpu(force, outcome):
    fleet = Fleet()
    one_frozen(fleet)
    attempts = fleet.attempts(force=force)
    await attempts.watch.nodes.take_inventory()
    assert (await repair_now(attempts, "n0", 1, lambda _: None)).outcome == outcome


@virtual
async def test_health_fails_when_sweeps_stop_but_not_for_an_exporter_that_hangs():
    fleet = Fleet()
    hung = Failure(Code.EXPORTER_HUNG, "no answer")
    fleet.scrape = lambda _: sleep(10, hung)
    async with fleet.watched(repair=False):
        await sleep(600)
        assert fleet.watch.scheduler.is_alive
        fleet.inventory = lambda: sleep(DAY)
        await sleep(600)
        assert not fleet.watch.scheduler.is_alive


@virtual
async def test_slow_evidence_of_one_node_does_not_hold_up_the_others():
    fleet = Fleet(20)

    async def evidence(_node):
        await sleep(60)
        return {}

    fleet.evidence = evidence
    for host in fleet.hosts[:4]:
        deafen(host)
    async with fleet.watched(budget=Budget(max_concurrent_percent=20)):
        await sleep(HOUR)
    assert outcomes(fleet) == ["cured"] * 4
    # Nodes are checked in turn, so the first repair can start a tick before the rest are found.
    assert fleet.ledger.attempts[-1].started - fleet.ledger.attempts[0].started < 120


@virtual
async def test_the_node_that_has_waited_longest_is_next():
    fleet = Fleet(20)
    async with fleet.watched():
        for number in (5, 9, 1):
            deafen(fleet.hosts[number])
            await sleep(30)
        await sleep(HOUR / 2)
    assert [attempt.node for attempt in fleet.ledger.attempts] == ["n5", "n9", "n1"]


@virtual
async def test_a_new_watch_does_not_favour_the_first_names():
    fleet = Fleet(20)
    async with fleet.watched():
        deafen(fleet.hosts[5])
        await sleep(HOUR / 2)
    assert queued([], {"n1", "n5", "n9", "n10"}, fleet.ledger) == ["n9", "n10", "n1", "n5"]
    assert queued(["n2", "n1"], {"n1", "n9"}, fleet.ledger) == ["n1", "n9"]


@pytest.mark.parametrize("ahead", [-9 * DAY, -600, 9 * DAY])
@virtual
async def test_a_release_gives_one_new_budget_whatever_its_clock(ahead):
    fleet = Fleet()
    host = fleet.hosts[0]
    async with fleet.watched():
        await sleep(60)
        freeze(host.gpus + host.hostengine.gpus + host.exporter.gpus)
        await sleep(HOUR)
        assert outcomes(fleet) == ["failed"] * 2
        await release_at(now() + ahead, fleet.store, None, "n0")
        await sleep(2 * HOUR)
    assert outcomes(fleet) == ["failed"] * 4


@pytest.mark.parametrize("repair", [False, True])
@virtual
async def test_a_slow_exporters_interval_is_learnt_and_kept(repair):
    fleet = Fleet()
    exporter = fleet.hosts[0].exporter
    exporter.interval = 300
    async with fleet.watched(repair=repair):
        await sleep(1200)
        del fleet.events[:], fleet.deletions[:]
        await sleep(HOUR)
        assert fleet.codes() == [Code.EXPORTER_SLOW]
    async with fleet.watched(repair=repair):
        await sleep(HOUR)
        frozen = [it for it in fleet.events if it.code == Code.EXPORTER_FROZEN]
        assert (frozen, fleet.deletions) == ([], [])
        freeze(exporter.gpus)
        await sleep(1500)
    assert Code.EXPORTER_FROZEN in [it.code for it in fleet.said("raised")]


@virtual
async def test_a_restored_ledger_repeats_no_restart():
    fleet = Fleet()
    deafen(fleet.hosts[0])
    async with fleet.watched():
        await sleep(900)
    for version in fleet.store.versions.copy():
        fleet.store.restore(version)
        async with fleet.watched():
            await sleep(400)
        assert (fleet.deleted(), fleet.ledger.open_attempts) == (BOTH, [])


@virtual
async def test_exporters_that_stall_leave_slots_for_the_others():
    fleet = Fleet(30)
    scrape, looks = fleet.scrape, []

    async def stalling(node):
        if node.name == "n0":
            looks.append(now())
        elif int(node.name[1:]) <= 20:
            await sleep(10)
            return Failure(Code.EXPORTER_HUNG, "only a part of the answer")
        return await scrape(node)

    fleet.scrape = stalling
    watch = Watch(fleet, Config(scrape=ScrapeConfig(concurrency=4)), fleet.events.append, now)
    with suppress(TimeoutError):
        await wait_for(watch.scheduler.run(), 600)
    assert sum(time > 150 for time in looks) >= 450 / 15 - 1


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda page: page + b"# TYPE DCGM_FI_DRIVER_VERSION label\n", Code.PAGE_REJECTED),
        (lambda _: b'DCGM_FI_DEV_XID_ERRORS{gpu="0",UUID="GPU-1"} 119\n', Code.GPU_MISSING),
    ],
)
@virtual
async def test_no_restart_for_a_rejected_page_or_one_with_only_an_xid(change, code):
    fleet = Fleet()

    async def scrape(_):
        return read_page(change(fleet.hosts[0].exporter.page(now())))

    fleet.scrape = scrape
    async with fleet.watched():
        await sleep(900)
    assert (code in fleet.codes(), fleet.deleted()) == (True, [])
