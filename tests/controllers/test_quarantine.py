from asyncio import sleep

import pytest
from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.ledger import HOUR
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.model.scrape import RECOVERY_ACTION, ROW_REMAP_FAILURE
from gpuvigil.sim.isolator import SimIsolator
from gpuvigil.storage.ledger_json import read_ledger
from tests.support.clock import virtual
from tests.support.quarantine import HOLD, Fleet
from tests.support.simulation import now


@virtual
async def test_a_fault_does_not_wait_for_a_sweep_and_the_hold_is_kept():
    fleet = Fleet()
    async with fleet.watched():
        fleet.xid(79)
        await sleep(0.1)
        assert fleet.marked() == ["n0"]
        await sleep(HOUR)
        fleet.agents["n0"].reboot()
        await sleep(HOLD - 1)
        assert fleet.marked() == ["n0"]
        await sleep(40)
        assert fleet.marked() == []
        await sleep(60)
        assert fleet.watch.reporter.prepare_report()().verdict == "ok"


@virtual
async def test_silence_and_a_relapse_start_the_hold_again():
    fleet = Fleet()
    async with fleet.watched():
        fleet.xid(79)
        await sleep(1)
        fleet.agents["n0"].reboot()
        await sleep(HOLD - 100)
        fleet.silent.add("n0")
        await sleep(HOUR)
        fleet.silent.clear()
        await sleep(HOLD - 1)
        fleet.xid(48)
        await sleep(HOUR)
    assert [event.action for event in fleet.said("acted")] == ["taint"]


@virtual
async def test_a_third_fault_in_a_week_needs_a_person():
    fleet = Fleet()
    async with fleet.watched():
        for stays in ([], [], ["n0"]):
            fleet.xid(79)
            await sleep(1)
            fleet.agents["n0"].reboot()
            await sleep(2 * HOLD)
            assert fleet.marked() == stays
        assert "third fault" in fleet.watch.reporter.prepare_report()().nodes[0].findings[0].remedy
        await fleet.release()
        await sleep(60)
        assert (fleet.marked(), fleet.watch.reporter.prepare_report()().verdict) == ([], "ok")
        assert read_ledger(fleet.store.text).quarantine_times == {}


@virtual
async def test_a_fault_on_every_node_stops_at_the_budget_also_after_a_restart():
    fleet = Fleet(29)
    async with fleet.watched():
        for name in fleet.by_name:
            fleet.xid(79, name)
        await sleep(60)
    first = fleet.marked()
    assert (len(first), len(fleet.said("refused"))) == (2, 27)
    async with fleet.watched():
        assert fleet.marked() == first
        fleet.agents[first[0]].reboot()
        await sleep(2 * HOLD)
    assert (len(fleet.marked()), first[0] in fleet.marked()) == (2, False)


@virtual
async def test_a_release_also_waives_a_fault_that_the_budget_kept_out():
    fleet = Fleet(2)
    async with fleet.watched():
        for name in ("n1", "n0"):
            fleet.xid(79, name)
            await sleep(1)
        await fleet.release()
        fleet.agents["n1"].reboot()
        await sleep(2 * HOLD)
    async with fleet.watched():
        assert fleet.marked() == []


@virtual
async def test_neither_a_mended_gpu_whose_agent_falls_silent_nor_a_new_machine_is_marked():
    fleet = Fleet(2)
    async with fleet.watched():
        for name in ("n0", "n1"):
            fleet.xid(79, name)
            await sleep(1)
        assert (
            "`gpuvigil release n1 GPU-"
            in fleet.watch.reporter.prepare_report()().nodes[1].findings[0].remedy
        )
        fleet.agents["n1"].reboot()
        await sleep(1)
        fleet.silent.add("n1")
        await sleep(60)

        async def with_another_n0():
            return replace(
                await SimIsolator.isolation_state(fleet.isolator),
                machines={"n0": "new", "n1": ""},
                marked={"n0": ()},
            )

        fleet.isolator.isolation_state = with_another_n0
        await sleep(HOUR)
    assert fleet.marked() == []


@virtual
async def test_a_node_that_lacks_a_gpu_is_not_called_healthy():
    fleet = Fleet()
    async with fleet.watched():
        assert (await fleet.watch.nodes.faults.node_conditions())["n0"].healthy
        del fleet.hosts[0].gpus[1]
        await sleep(60)
        assert (await fleet.watch.nodes.faults.node_conditions())["n0"].healthy is None


@virtual
async def test_no_mark_without_its_record_or_against_the_switch():
    fleet = Fleet()

    async def cannot_save(*_):
        raise PlatformError("etcd is away")

    fleet.store.save = cannot_save
    async with fleet.watched():
        fleet.xid(79)
        await sleep(60)
        del fleet.store.save
        fleet.store.switched_off = "off"
        await sleep(60)
        assert (fleet.marked(), [it.reason for it in fleet.said("refused")]) == (
            [],
            ["ledger", "switched-off"],
        )
        fleet.store.switched_off = None
        await sleep(10)
    assert fleet.marked() == ["n0"]


@virtual
async def test_without_the_flag_it_only_proposes():
    fleet = Fleet(2)
    async with fleet.watched(acting=False):
        fleet.xid(79, "n0")
        fleet.xid(79, "n1")
        await sleep(HOUR)
        assert [len(fleet.said(it)) for it in ("proposed", "refused", "acted")] == [1, 1, 0]
        fleet.agents["n0"].reboot()
        await sleep(2 * HOLD)
    assert [event.node for event in fleet.said("cleared")] == ["n0"]
    assert (fleet.marked(), fleet.store.writes) == ([], 0)


@virtual
async def test_with_no_agent_failed_memory_on_the_page_counts_until_the_gpu_is_replaced():
    fleet = Fleet(agents=False)
    gpus = fleet.hosts[0].exporter.gpus
    async with fleet.watched():
        gpus[0].overrides = ((ROW_REMAP_FAILURE, 1),)
        await sleep(60)
        gpus[0].overrides = ()
        await sleep(HOUR)
        assert fleet.marked() == ["n0"]
        gpus[0].host = "the spare"
        await sleep(2 * HOLD)
    assert fleet.marked() == []


@virtual
async def test_a_place_in_the_budget_is_not_free_until_its_mark_is_gone():
    fleet = Fleet(2)
    reconcile = fleet.isolator.reconcile

    def cannot_lift(node, faults, whole):
        if not faults:
            raise PlatformError("the API server is away")
        return reconcile(node, faults, whole)

    async with fleet.watched():
        for name in ("n0", "n1"):
            fleet.xid(79, name)
            await sleep(20)
        fleet.isolator.reconcile = cannot_lift
        fleet.agents["n0"].reboot()
        await sleep(2 * HOLD)
        assert fleet.marked() == ["n0"]
        fleet.isolator.reconcile = reconcile
        await sleep(60)
    assert fleet.marked() == ["n1"]


@pytest.mark.parametrize("earlier", ["lifted", "held"])
@virtual
async def test_an_older_ledger_lifts_no_mark(earlier):
    fleet = Fleet()
    async with fleet.watched():
        fleet.xid(48)
        await sleep(1)
        backups = {"held": fleet.store.text}
        fleet.agents["n0"].reboot()
        await sleep(2 * HOLD)
        backups["lifted"] = fleet.store.text
        fleet.xid(79)
        await sleep(1)
    fleet.store.restore(backups[earlier])
    fleet.agents["n0"].tracker.faults.clear()
    async with fleet.watched():
        await sleep(HOUR)
        assert fleet.marked() == ["n0"]
        fleet.agents["n0"].reboot()
        await sleep(2 * HOLD)
    assert [event.action for event in fleet.said("acted")] == ["taint", "untaint"] * 2


@virtual
async def test_a_release_in_an_older_ledger_lifts_no_mark():
    fleet = Fleet()
    await fleet.release(ahead=9 * HOUR)
    backup, fleet.store.text = fleet.store.text, None
    async with fleet.watched():
        fleet.xid(79)
        await sleep(60)
        fleet.store.restore(backup)
        await sleep(HOUR)
    assert fleet.marked() == ["n0"]


@virtual
async def test_an_older_ledger_marks_no_node_that_was_mended_since():
    fleet = Fleet()
    async with fleet.watched():
        fleet.xid(79)
        await sleep(1)
        backup = fleet.store.text
        fleet.agents["n0"].reboot()
        await sleep(2 * HOLD)
    fleet.store.restore(backup)
    async with fleet.watched():
        await sleep(2 * HOLD)
    assert [event.action for event in fleet.said("acted")] == ["taint", "untaint"]
    assert read_ledger(fleet.store.text).quarantines == {}


@virtual
async def test_a_change_of_the_date_ends_no_hold_and_a_release_covers_no_later_fault():
    fleet = Fleet()
    async with fleet.watched():
        fleet.xid(79)
        await sleep(1)
        fleet.agents["n0"].reboot()
        await sleep(40)
        fleet.date.shift = 600
        await sleep(HOLD - 60)
        assert fleet.marked() == ["n0"]
        await fleet.release(ahead=HOUR)
        fleet.agents["n0"].tracker.epoch = -HOUR
        fleet.xid(119)
        await sleep(2 * HOUR)
    assert fleet.marked() == ["n0"]


@virtual
async def test_a_node_whose_agent_may_have_missed_a_fault_is_neither_healthy_nor_marked():
    fleet = Fleet()
    agent = fleet.agents["n0"]
    async with fleet.watched():
        agent.tracker.note_record(Record(Topic.GAP, text="records were lost"), now())
        agent.sample()
        await sleep(60)
        node_condition = (await fleet.watch.nodes.faults.node_conditions())["n0"]
        assert (node_condition.healthy, node_condition.reason) == (None, "FaultsUnknown")
        assert (fleet.watch.reporter.prepare_report()().verdict, fleet.marked()) == ("unknown", [])
        agent.reboot()
        await sleep(60)
        assert (await fleet.watch.nodes.faults.node_conditions())["n0"].healthy


@virtual
async def test_each_request_for_a_reset_on_a_page_is_one_fault():
    fleet = Fleet(agents=False)
    gpu = fleet.hosts[0].exporter.gpus[0]

    async def marked_after(action):
        gpu.overrides = ((RECOVERY_ACTION, action),)
        await sleep(2 * HOLD)
        return bool(fleet.marked())

    async with fleet.watched():
        assert [await marked_after(it) for it in (0, 3, 1, 0)] == [False, False, True, False]
    gpu.overrides = ((RECOVERY_ACTION, 2),)
    async with fleet.watched():
        assert await marked_after(2)
        await fleet.release(gpu=gpu.uuid)
        assert not await marked_after(2)
    async with fleet.watched():
        assert [await marked_after(it) for it in (2, 0, 1)] == [False, False, True]


@virtual
async def test_a_reboot_is_named_though_the_driver_is_seen_to_load_first():
    fleet = Fleet()
    async with fleet.watched():
        fleet.xid(79)
        agent = fleet.agents["n0"]
        agent.host.driver_up = False
        agent.tracker.note_record(Record(Topic.LOADED), 0)
        agent.reboot()
        await sleep(30)
        agent.host.driver_up = True
        agent.sample()
        await sleep(2 * HOLD)
    assert "the node has rebooted" in fleet.said("acted")[-1].detail


@virtual
async def test_many_held_nodes_neither_stall_the_loop_nor_delay_the_next_fault():
    """A turn of a large watch's loop is long, and a new fault waits for the running pass."""
    fleet, turns = Fleet(300), []
    reconcile = fleet.isolator.reconcile

    def counting(*args):
        turns[-1] += 1
        return reconcile(*args)

    async with fleet.watched(percent=100):
        for name in list(fleet.agents)[1:]:
            fleet.xid(79, name)
        await sleep(1)
        fleet.isolator.reconcile = counting
        fleet.xid(79, "n0")
        while sum(turns) < 300:
            turns.append(0)
            assert len(turns) < 1000
            await sleep(0)
        del fleet.isolator.reconcile
    assert len(fleet.marked()) == 300
    assert 2 <= len([*filter(None, turns)]) <= 4
