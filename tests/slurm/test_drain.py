"""`watch --quarantine` on real Slurm, with real agents."""

import asyncio
import json
import signal

import pytest

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.formats.slurm.drain_reason import Author
from gpuvigil.platforms.slurm.drainer import SlurmDrainer
from gpuvigil.platforms.slurm.scontrol import Scontrol
from tests.support.command import gpuvigil
from tests.support.nvml.machine import Machine
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("slurm")

FAULT = Fault("1a-2b", Code.XID, "XID 79", 1.0, "GPU-1", "0000:18:00", 79, "boot-1")


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir()
    return f"--state-dir={tmp_path / 'state'}"


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").write_text("0123456789abcdef\n")
    return f"--key-file={tmp_path / 'key'}"


@pytest.fixture
def agents_on(slurm, on_metal, agent, port, key, tmp_path):
    def start(*names):
        on_metal(*names)
        machines = [Machine(tmp_path / name, name) for name in names]
        return [agent(it, key, address=f"{slurm.addresses[it.name]}:{port}") for it in machines]

    return lambda *names: [it.ready() for it in start(*names)]


@pytest.fixture
def quarantining(watch, port, state):
    common = ("--quarantine", "--hold=500ms", "--interval=1s", f"--exporter-port={port}", state)
    return lambda *args: watch(*common, *args)


def reconcile(name, *faults, author=Author.WATCH, in_between=lambda: None, program="scontrol"):
    async def run():
        isolator = SlurmDrainer(Scontrol(30, program), author)
        await isolator.isolation_state()
        in_between()
        return [change.action async for change in isolator.reconcile(name, faults)]

    return asyncio.run(run())


def test_a_fatal_xid_drains_and_recovery_returns(slurm, agents_on, quarantining, key, state):
    first, second, third = agents_on("gpu1", "gpu2", "gpu3")
    slurm.update("gpu2", State="DRAIN", Reason="new fans")
    running, watcher = slurm.start_job("gpu1"), quarantining(key)
    assert slurm.next_jobs_node("--exclude=gpu[3-18]") == "gpu1"

    second.machine.log_xid(0, 79)
    assert "new fans" in watcher.wait_for(event="refused", node="gpu2")["detail"]
    assert "new fans" in gpuvigil("status", "gpu2", state).out
    first.machine.log_xid(0, 79, "$(touch injected) `touch injected`; Kill task failed")
    watcher.wait_for(action="drain", node="gpu1")
    assert slurm.drains()["gpu1"].startswith("gpuvigil: xid 79 @18:00 (v2 watch pci=0000:18:00 ")
    assert not any(word in slurm.drains()["gpu1"] for word in ("touch", "Kill"))
    assert (slurm.state("gpu1"), slurm.job_state(running)) == ("draining", "RUNNING")
    assert slurm.next_jobs_node("--exclude=gpu[5-18]") in ("gpu3", "gpu4")
    assert slurm.finish(running) == "COMPLETED"

    third.machine.log_xid(0, 79)
    assert watcher.wait_for(event="refused", node="gpu3")["reason"] == "quarantine-budget"
    marks = json.loads(gpuvigil("status", state, "--format=json").out)["marks"]
    assert marks == {"gpu1": ["drained by the watch for xid 79 at 0000:18:00"]}

    for recovered in (third, second):
        recovered.reboot()
        watcher.wait_for(event="cleared", node=recovered.machine.name, code="xid")
    first.reboot()
    assert "rebooted" in watcher.wait_for(action="undrain", node="gpu1")["detail"]
    assert slurm.next_jobs_node("--nodelist=gpu1") == "gpu1"
    assert slurm.drains() == {"gpu2": "new fans"}


def test_a_drain_outlives_a_resume_and_the_ledger_but_not_a_release(
    slurm, agents_on, quarantining, key, state, tmp_path
):
    (broken,) = agents_on("gpu1")
    broken.machine.log_xid(3, 79)
    unsigned = quarantining()
    assert unsigned.wait_for(event="refused", node="gpu1")["reason"] == "no-witness"
    assert slurm.drains() == {}
    unsigned.kill()

    watcher = quarantining(key)
    watcher.wait_for(action="drain")
    slurm.update("gpu1", State="RESUME")
    eventually(lambda: len(watcher.events(action="drain")) == 2)
    assert "it was removed while" in watcher.events(action="drain")[1]["detail"]
    watcher.kill()

    broken.stop()
    (tmp_path / "state/ledger.json").unlink()
    watcher = quarantining(key)
    watcher.wait_for(event="raised", node="gpu1", code="xid")
    assert [*slurm.drains()] == ["gpu1"]

    broken.start()
    result = gpuvigil("release", "gpu1", state)
    assert result.code == 0
    watcher.sweep(2)
    assert slurm.drains() == {}


def test_a_reason_that_came_after_the_survey_is_kept(slurm):
    def take_over():
        slurm.update("gpu1", State="DRAIN", Reason="mine\nsecond line")

    with pytest.raises(PlatformError, match="mine second line"):
        reconcile("gpu1", FAULT, in_between=take_over)
    slurm.update("gpu1", State="RESUME")

    assert reconcile("gpu1", FAULT) == ["drain"]
    assert reconcile("gpu1", in_between=take_over) == []
    assert slurm.state("gpu1").startswith("drained")


def test_a_write_is_read_back(slurm, tmp_path):
    overtaken = tmp_path / "scontrol"
    overtaken.write_text(
        '#!/bin/sh\nscontrol "$@" && if [ "$1" = update ]; then\n'
        'scontrol update "$2" State=DRAIN Reason=theirs; fi\n'
    )
    overtaken.chmod(0o755)
    with pytest.raises(PlatformError, match="someone changed that"):
        reconcile("gpu1", FAULT, program=str(overtaken))
    assert reconcile("gpu2", FAULT) == ["drain"]
    with pytest.raises(PlatformError, match="someone drained it again"):
        reconcile("gpu2", program=str(overtaken))


def test_an_undrain_leaves_a_down_node_down(slurm):
    reconcile("gpu1", FAULT)
    slurm.update("gpu1", State="DOWN", Reason=slurm.drains()["gpu1"])
    assert reconcile("gpu1") == ["undrain"]
    assert slurm.state("gpu1").startswith("down")


def test_only_a_person_lifts_the_drains_of_both(slurm, state):
    reconcile("gpu1", FAULT, author=Author.HEALTHCHECK)
    assert reconcile("gpu1") == []
    assert "drained by the healthcheck" in gpuvigil("status", state).out
    assert "release on the node itself" in gpuvigil("release", "--all", state).out
    assert slurm.drains() == {}


@pytest.mark.parametrize("name", ["ALL", "gpu[1-2]", "gpu1,gpu2", "-V", "gpu1;touch x", "$(id)"])
def test_a_name_is_one_node_or_refused(slurm, name):
    with pytest.raises(PlatformError, match="not the name of one Slurm node"):
        asyncio.run(Scontrol(30).drain(name, "no"))
    assert slurm.drains() == {}


def test_no_shell_sees_a_reason(slurm, tmp_path):
    reason = f"$(touch {tmp_path}/x); `touch {tmp_path}/x` State=DOWN"
    asyncio.run(Scontrol(30).drain("gpu1", reason))
    assert (slurm.drains(), slurm.state("gpu1")) == ({"gpu1": reason}, "drained")
    assert not (tmp_path / "x").exists()


def test_a_failed_check_drains_until_it_passes(slurm, agents_on, quarantining, key):
    (running,) = agents_on("gpu1")
    watcher = quarantining(key)
    running.machine.set(fabric_status=999)
    watcher.wait_for(action="drain")
    assert slurm.drains()["gpu1"].startswith("gpuvigil: fabric @")
    running.reboot()
    watcher.sweep(3)
    assert "gpu1" in slurm.drains()
    running.machine.set(fabric_status=0)
    eventually(lambda: not slurm.drains())


def test_an_incident_names_its_jobs_and_outlives_a_crash_and_a_leader(
    slurm, agents_on, quarantining, key, state
):
    late, whole = agents_on("gpu1", "gpu2")
    slurm.finish(slurm.start_job("gpu1"))
    options = key, "--max-quarantine-percent=100"
    first = quarantining(*options)
    eventually(lambda: first.metric("acting"))
    second, jobs = quarantining(*options), [slurm.start_job("gpu1"), slurm.start_job("gpu2", 8)]
    second.sweep(3)

    def faults():
        answer = json.loads(gpuvigil("history", state, "--format=json").out)
        return sorted((it for it in answer["incidents"] if it["xid"]), key=lambda it: it["node"])

    whole.machine.log_xid(0, 79)
    assert first.wait_for(event="affected", node="gpu2")["workloads"] == [jobs[1]]
    eventually(lambda: [it["workloads_on_gpu"] for it in faults()] == [[jobs[1]]])
    # No watch runs when this fault comes, and its job has ended before one does.
    first.process.send_signal(signal.SIGSTOP)
    late.machine.log_xid(3, 79)
    for job in jobs:
        slurm.finish(job)
    first.kill()
    eventually(lambda: [it["workloads"] for it in faults()] == [[job] for job in jobs])
    assert [it["workloads_on_gpu"] for it in faults()] == [[], [jobs[1]]]

    second.kill()
    whole.reboot()
    late.reboot()
    quarantining(*options)
    eventually(lambda: [bool(it["end"]) for it in faults()] == [True, True])
    eventually(lambda: slurm.drains() == {})
    assert gpuvigil("history", state, "--workload", jobs[0]).out.count("gpu1  xid 79") == 1
