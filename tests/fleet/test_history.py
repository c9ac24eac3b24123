"""The history of a whole watch, on a simulated fleet and the virtual clock."""

import asyncio
import gzip
from asyncio import sleep

import pytest
from msgspec.structs import replace

from gpuvigil.config.fleet import Config, WatchConfig
from gpuvigil.core.checks.signals import PCIE_WIDTH
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import Workload
from gpuvigil.core.history.workloads import ScheduledWorkload
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import State, Unavailability
from gpuvigil.core.model.ledger import DAY, HOUR, WEEK
from gpuvigil.core.model.scrape import Failure
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.fleet.history.recorder import HistoryRecorder
from gpuvigil.fleet.history.writer import HistoryWriter
from gpuvigil.fleet.watch import Watch
from gpuvigil.storage.history_json import HEAD, PARTS
from gpuvigil.storage.status_json import load_status
from tests.support.clock import virtual
from tests.support.history import Fleet
from tests.support.quarantine import HOLD
from tests.support.simulation import now

POD = Workload("team-a/serve-n0", on_gpu=True)


@virtual
async def test_a_fault_is_one_incident_from_its_line_to_its_return():
    fleet = Fleet()
    gpu = fleet.by_name["n0"].gpus[1]
    async with fleet.running():
        began = now()
        fleet.xid(43, gpu=0)
        fleet.xid(79, gpu=1)
        await sleep(10)
        (it,) = await fleet.incidents()
        assert (it.code, it.xid, it.start, it.detected, it.end) == ("xid", 79, began, began, None)
        assert (it.gpu.uuid, it.gpu.index, it.gpu.pci) == (gpu.uuid, "1", gpu.pci)
        assert (it.workloads, it.process) == ((POD,), "python3 (pid 4242)")
        assert it.kernel_lines == (
            f"NVRM: Xid (PCI:{gpu.pci}): 79, pid=4242, name=python3, Ch 00000008",
        )
        assert [event.workloads for event in fleet.said("affected")] == [(POD.name,)]
        assert (await load_status(fleet.store)).nodes[0].affected[0].workloads == (POD,)

        await sleep(590)
        fleet.agents["n0"].reboot()
        await sleep(HOLD + 100)
    (it,) = await fleet.incidents()
    assert it.end - began == pytest.approx(600 + HOLD + 30, abs=30)
    assert (it.ending, it.times) == ("recovered: the node has rebooted", 1)
    assert [action.action for action in it.actions] == ["taint", "untaint"]
    assert (it.gpu.serial[:3], len(fleet.workloads.told)) == ("165", 1)


@pytest.mark.parametrize("acts", [True, False])
@pytest.mark.parametrize("lives", [0.1, 0.3, 1, 100])
@virtual
async def test_a_crash_neither_loses_nor_doubles_it(acts, lives):
    fleet = Fleet()
    async with fleet.running(acts, crash=True):
        began = now()
        fleet.xid(79)
        await sleep(lives)
    fleet.silent.add("n0")
    async with fleet.running(acts, crash=True):
        await sleep(600)
        assert all(it.end is None for it in await fleet.incidents(code="xid"))
    fleet.silent.clear()
    async with fleet.running(acts, crash=True):
        (it,) = await fleet.incidents(code="xid")
        assert (it.end, it.workloads) == (None, (POD,))
        assert it.start == pytest.approx(began, abs=0.01)
    fleet.agents["n0"].reboot()
    async with fleet.running(acts):
        await sleep(HOLD + 60)
    (ended,) = await fleet.incidents(code="xid")
    async with fleet.running(acts):
        assert await fleet.incidents(code="xid") == [ended]
    assert ended.ending == "recovered: the node has rebooted"


@virtual
async def test_a_release_ends_it_and_a_restart_does_not_bring_it_back():
    fleet = Fleet()
    async with fleet.running():
        fleet.xid(79)
        await sleep(60)
        await fleet.release()
        await sleep(60)
    async with fleet.running():
        assert [it.ending for it in await fleet.incidents()] == ["released by a person"]


@virtual
async def test_a_repair_and_a_degraded_check_are_incidents():
    fleet = Fleet(2, checks=True)
    async with fleet.running(repair=True):
        await sleep(900)
        began = now()
        fleet.by_name["n0"].exporter.gpus = []
        fleet.by_name["n1"].gpus[0].overrides = ((PCIE_WIDTH, 8),)
        await sleep(900)
    async with fleet.running():
        assert [it.end for it in await fleet.incidents(code="pcie-width")] == [None]
        fleet.by_name["n1"].gpus[0].overrides = ()
        await sleep(300)
    (blind,), (narrow,) = await fleet.incidents(node="n0"), await fleet.incidents(node="n1")
    assert (blind.kind, blind.ending) == ("monitoring", "repaired by a restart")
    assert [it.action for it in blind.actions][-2:] == ["restart-exporter", "cured"]
    assert began <= blind.start <= began + 15 < blind.detected
    assert (narrow.kind, narrow.ending) == ("degraded", "the check passes again")
    assert (narrow.workloads[0].name, fleet.workloads.told) == ("team-a/serve-n1", [])


@virtual
async def test_a_history_that_cannot_be_written_blocks_nothing_and_is_written_later():
    fleet = Fleet()
    fleet.store.refusal = "no space left"
    async with fleet.running() as app:
        fleet.xid(79)
        await sleep(0.01)
        assert fleet.marked() == ["n0"]
        await sleep(60)
        assert (await load_status(fleet.store)).history_error == "no space left"
        assert "no space left" in (await app.history.history()).problems[0]
        assert (len(fleet.said("affected")), await fleet.incidents()) == (1, [])
        fleet.store.refusal = ""
        await sleep(70)
        assert (len(await fleet.incidents()), app.history.trouble) == (1, "")


@pytest.mark.parametrize("content", [b"\0 damaged", gzip.compress(b'{"version": 2}', mtime=0)])
@pytest.mark.parametrize("name", [HEAD, PARTS[2]])
@virtual
async def test_a_damaged_or_newer_history_is_not_overwritten(name, content):
    fleet = Fleet()
    fleet.store.documents[name] = content
    async with fleet.running() as app:
        fleet.xid(79)
        await sleep(70)
        assert (fleet.marked(), fleet.store.documents[name]) == (["n0"], content)
        assert name in app.history.trouble
        assert name in (await fleet.history()).history.problems[0]
        del fleet.store.documents[name]
        await sleep(70)
        assert [it.workloads for it in await fleet.incidents()] == [(POD,)]


@virtual
async def test_a_deleted_part_is_seen():
    fleet = Fleet()
    async with fleet.running():
        fleet.xid(79)
        await sleep(70)
    del fleet.store.documents[PARTS[1]]
    assert "was deleted" in (await fleet.history()).history.problems[0]
    lost = now()
    async with fleet.running():
        assert (await fleet.history()).history.head.complete_since == lost


@virtual
async def test_of_two_watches_with_no_lease_only_one_records():
    fleet = Fleet()
    async with fleet.running(acts=False) as first:
        async with fleet.running(acts=False, crash=True):
            fleet.xid(79)
            await sleep(70)
            assert len((await first.history.history()).incidents) == 1
        fleet.xid(79, gpu=1)
        await sleep(300)
    assert [it.gpu.index for it in await fleet.incidents()] == ["0", "1"]
    assert len(fleet.said("affected")) == 2


@virtual
async def test_workloads_that_cannot_be_listed_are_unknown():
    async def refuse(*_):
        raise PlatformError("no permission")

    fleet = Fleet()
    fleet.workloads.workloads_on = refuse
    async with fleet.running():
        fleet.xid(79)
        await sleep(60)
    assert [it.workloads_error for it in await fleet.incidents()] == ["no permission"]
    assert (await fleet.history(workload="train-0")).without_workloads == 1


def run_only(fleet, pod):
    async def workloads_on(node, _since):
        return [ScheduledWorkload(pod, uuids=frozenset(it.uuid for it in fleet.by_name[node].gpus))]

    fleet.workloads.workloads_on = workloads_on


@virtual
async def test_each_later_fault_names_its_own_workload():
    fleet = Fleet()
    async with fleet.running(acts=False):
        for pod, xid in (("a/first", 119), ("a/second", 79), ("a/in-the-hold", 95)):
            if xid == 95:
                fleet.agents["n0"].reboot()
                await sleep(60)
            run_only(fleet, pod)
            fleet.xid(xid)
            await sleep(600)
    first, second = await fleet.incidents()
    assert ({it.name for it in first.workloads}, first.end) == (
        {"a/first", "a/second"},
        second.start,
    )
    assert ([it.name for it in second.workloads], second.xid) == (["a/in-the-hold"], 95)
    assert len(fleet.workloads.told) == 3


@virtual
async def test_a_late_lookup_says_that_workloads_may_be_missing():
    fleet = Fleet()
    fleet.xid(79)
    await sleep(HOUR)
    async with fleet.running():
        (it,) = await fleet.incidents()
    assert it.workloads_error == "they were looked up 60m after it happened"


@virtual
async def test_a_watch_that_cannot_write_from_its_start_loses_nothing():
    fleet = Fleet()
    async with fleet.running():
        fleet.xid(79)
        await sleep(100)
    fleet.store.refusal = "no space left"
    async with fleet.running():
        fleet.agents["n0"].reboot()
        await sleep(HOLD + 200)
        fleet.xid(79)
        await sleep(100)
        fleet.store.refusal = ""
        await sleep(100)
        assert [bool(it.end) for it in await fleet.incidents()] == [True, False]
        del fleet.store.documents[PARTS[1]]
        await sleep(1000)
        assert len(await fleet.incidents()) == 2


@virtual
async def test_a_gpu_that_vanishes_has_not_passed_its_check():
    fleet = Fleet(2, checks=True)
    host = fleet.by_name["n0"]
    async with fleet.running():
        await sleep(900)
        host.gpus[0].overrides = ((PCIE_WIDTH, 8),)
        await sleep(900)
        del host.gpus[0]
        host.boot()
        await sleep(900)
    assert [it.end for it in await fleet.incidents(code="pcie-width")] == [None]


@pytest.mark.parametrize(("case", "share"), [("cordon", "out_of_service"), ("off", "unknown")])
@virtual
async def test_no_gpu_of_such_a_node_is_in_service(case, share):
    async def unreachable(_node):
        return Failure(Code.EXPORTER_DOWN, "no route to host")

    fleet = Fleet(agents=case == "cordon")
    async with fleet.running():
        if case == "cordon":
            fleet.isolator.holds_whole = lambda _: True
            fleet.xid(79)
        else:
            fleet.scrape = unreachable
        await sleep(900)
        assert (await fleet.history(since=600)).gpu_time.service[share] == 1


@pytest.mark.slow
@virtual
async def test_the_availability_of_a_week_equals_the_figure_worked_out_by_hand():
    """Two nodes of two GPUs have 672 GPU hours in a week."""
    fleet, down, interval = Fleet(2), set(), 60
    listed, away = fleet.node, Unavailability(State.DOWN, "it does not respond")
    fleet.node = lambda host: (
        replace(listed(host), source=None, unavailable=away) if host.name in down else listed(host)
    )

    def start():
        config = Config(watch=WatchConfig(interval), quarantine=QuarantineConfig(HOUR))
        watch = Watch(fleet, config, lambda event: recorder.note(event), now)
        recorder = HistoryRecorder(watch, None, interval, now)
        writer = HistoryWriter(
            recorder, watch.nodes, fleet.store, now, interval, lambda: True, False
        )
        return asyncio.gather(watch.scheduler.run(), recorder.run(), writer.run())

    async def at(day, hour=0):
        await sleep(day * DAY + hour * HOUR - now())

    watch = start()
    await at(1)
    fleet.xid(79)  # 1 GPU is out for 11 hours and the hold of 1 hour.
    await at(1, 11)
    fleet.agents["n0"].reboot()
    await at(2)
    watch.cancel()  # 4 GPUs are unknown for 18 hours.
    await at(2, 18)
    watch = start()
    await at(4)
    fleet.by_name["n1"].exporter.gpus = []  # 2 GPUs are not monitored for 9 hours.
    await at(4, 9)
    fleet.by_name["n1"].start_exporter()
    await at(5)
    down.add("n0")  # 2 GPUs are neither monitored nor in service for 15 hours.
    await at(5, 15)
    down.clear()
    await at(6, 18)
    watch.cancel()  # 4 GPUs are unknown for 6 hours.
    await at(7)

    async def hours(**question):
        it = (await fleet.history(since=WEEK, **question)).gpu_time
        seconds = it.total, it.monitored, it.not_monitored, it.in_service, it.out_of_service
        return pytest.approx([each / HOUR for each in seconds], abs=0.5)

    assert await hours() == [672, 672 - 96 - 48, 18 + 30, 672 - 96 - 42, 12 + 30]
    assert await hours(node="n1") == [336, 336 - 48 - 18, 18, 336 - 48, 0]
    assert [it.code for it in await fleet.incidents()] == ["xid", "exporter-empty"]
