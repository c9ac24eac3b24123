"""Drains through reboots, power cycles, prologs and Slurm's own reasons, on real Slurm."""

import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.command import gpuvigil
from tests.support.healthcheck import HEALTHCHECK, Node
from tests.support.nvml.machine import Machine
from tests.support.on_call import run_printed
from tests.support.servers import closed_port
from tests.support.slurm import slurm_cluster
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("slurm-life"), pytest.mark.slow]

PROLOG, EPILOG = ({"SLURM_SCRIPT_CONTEXT": f"{it}_slurmd"} for it in ("prolog", "epilog"))
HOOK = """#!/bin/sh
node={nodes}/$SLURMD_NODENAME
[ -e "$node/in-jobs" ] || exit 0
export GPUVIGIL_HEALTHCHECK_SETTINGS=$node/settings.toml GPUVIGIL_HEALTHCHECK_SYSLOG=$node/log
FAKE_NVML=$node exec {program}
"""
TOO_FEW = "gres/gpu count reported lower than configured (2 < 3)"


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    (hook := folder / "hook").write_text(HOOK.format(nodes=folder, program=HEALTHCHECK))
    hook.chmod(0o755)
    settings = (
        *(f"{it}={hook}" for it in ("Prolog", "Epilog")),
        *(f"{it}Program=/bin/true" for it in ("Reboot", "Suspend", "Resume")),
        *("SuspendTime=86400", "SuspendTimeout=1", "ResumeTimeout=600"),
        "SlurmctldParameters=power_save_interval=1",
    )
    with slurm_cluster(13, *settings, gpus=3) as slurm:
        yield slurm, folder, iter(slurm.names)


@pytest.fixture
def slurm(own_cluster, monkeypatch):
    for name, value in own_cluster[0].env.items():
        monkeypatch.setenv(name, value)
    return own_cluster[0]


@pytest.fixture
def node(slurm, own_cluster):
    """One that no other test has used."""
    _, folder, names = own_cluster
    return Node(folder / next(names), slurm, gpus=3, drain=True, max_quarantine_percent=100)


@pytest.fixture
def drained(slurm, node):
    assert node.check() == (0, "ok: 3 GPUs\n")
    node.log_xid(0, 79)
    assert "drained the node" in node.check()[1]
    return node


def flags(slurm, node):
    return slurm.record(node.name).state - {"NOT_RESPONDING"}


def release(node):
    return gpuvigil("release", node.name, "--platform=slurm", f"--state-dir={node.state}")


def test_a_node_that_waits_for_a_reboot_is_drained_and_still_waits(slurm, node):
    job = slurm.start_job(node.name)
    slurm.run("scontrol", "reboot", node.name)
    node.check()
    node.log_xid(0, 79)
    assert "drained the node" in node.check()[1]
    assert flags(slurm, node) == {"MIXED", "DRAIN", "REBOOT_REQUESTED"}
    assert "gpuvigil: xid 79 @18 " in slurm.run("sinfo", "-R", "-n", node.name)
    slurm.finish(job)


def test_a_reboot_that_resumes_the_node_ends_the_drain(slurm, drained):
    drained.configure(hold="1h")
    slurm.run("scontrol", "reboot", "nextstate=resume", drained.name)
    eventually(lambda: "REBOOT_ISSUED" in flags(slurm, drained))
    drained.reboot()
    drained.check()  # slurmd runs it before it registers.
    slurm.boot(drained.name)
    assert (drained.check(), flags(slurm, drained)) == ((0, "ok: 3 GPUs\n"), {"IDLE"})


def test_a_node_that_slurm_set_down_in_a_power_cycle_comes_back(slurm, drained):
    # As after SlurmdTimeout, which is too long to wait for.
    slurm.update(drained.name, State="DOWN", Reason=slurm.record(drained.name).reason)
    drained.reboot()
    slurm.boot(drained.name)
    assert "DOWN" in flags(slurm, drained)
    assert "resumed the node" in drained.check()[1]
    assert flags(slurm, drained) == {"IDLE"}


def test_a_node_that_slurm_powers_down_is_drained_again_only_if_its_fault_stands(slurm, drained):
    slurm.update(drained.name, State="POWER_DOWN")
    eventually(lambda: flags(slurm, drained) == {"IDLE", "POWERED_DOWN"})
    assert "it is POWERED_DOWN" in drained.check()[1]
    slurm.update(drained.name, State="POWER_UP")
    eventually(lambda: "POWERING_UP" in flags(slurm, drained))
    slurm.boot(drained.name)
    assert "drained the node" in drained.check()[1]


def has_registered_again(slurm, node):
    """Slurm rounds the boot time, so it can take the registration after a resume for a reboot."""
    if "DOWN" in (state := slurm.record(node.name).state):
        slurm.update(node.name, State="RESUME")
    return state == {"IDLE"}


def register_with_too_few(slurm, node):
    slurm.boot(node.name, missing_gpus=1)
    assert "INVALID_REG" in flags(slurm, node)
    assert node.check()[0] == 1
    slurm.boot(node.name)
    if slurm.record(node.name).reason != TOO_FEW:
        # Before 23.02 Slurm keeps the earlier reason, and sets a node DOWN that reboots.
        slurm.update(node.name, State="RESUME")
        eventually(lambda: has_registered_again(slurm, node))
        slurm.update(node.name, State="DRAIN", Reason=TOO_FEW)


def test_a_drain_whose_reason_slurm_has_replaced_is_lifted_on_proof(slurm, drained):
    register_with_too_few(slurm, drained)
    drained.reboot()
    assert "undrained the node" in drained.check()[1]
    assert flags(slurm, drained) == {"IDLE"}


def test_release_lifts_such_a_drain(slurm, drained):
    slurm.update(drained.name, State="DRAIN", Reason=TOO_FEW)
    assert (release(drained).code, flags(slurm, drained)) == (0, {"IDLE"})


def test_an_administrators_drain_stays_whatever_slurm_writes_over_it(slurm, drained):
    slurm.update(drained.name, State="DRAIN", Reason="ticket 4")
    drained.check()
    status = gpuvigil("status", "--platform=slurm", f"--state-dir={drained.state}")
    assert "ticket 4" in status.out
    slurm.update(drained.name, State="DRAIN", Reason=TOO_FEW)
    drained.reboot()
    drained.check()
    result = release(drained)
    assert (result.code, TOO_FEW in result.out, "State=RESUME" in result.out) == (1, True, True)
    assert flags(slurm, drained) == {"IDLE", "DRAIN"}


def test_fewer_gpus_than_slurm_counts(slurm, node):
    device = node.root / f"sys/bus/pci/devices/{node.pci(2)}.0"
    device.rename(aside := node.root / "aside")
    node.set(count=2)
    code, said = node.check()
    assert (code, "has 2 GPUs, but its Gres in Slurm has 3" in said) == (1, True)
    assert slurm.record(node.name).reason.startswith("gpuvigil: GPU lost (")
    node.reboot()
    assert (node.check()[0], flags(slurm, node)) == (1, {"IDLE", "DRAIN"})
    aside.rename(device)
    node.set(count=3)
    assert (node.check()[0], flags(slurm, node)) == (0, {"IDLE"})


def test_no_driver_keeps_jobs_away_only_if_the_settings_say_so(slurm, node):
    node.unload_module()
    code, said = node.check()
    assert (code, said.startswith("unknown: "), flags(slurm, node)) == (0, True, {"IDLE"})
    node.configure(require_gpus=True)
    assert node.check()[0] == 1
    assert slurm.record(node.name).reason.startswith("gpuvigil: no driver (")
    node.load_module()
    assert (node.check()[0], flags(slurm, node)) == (0, {"IDLE"})


def test_as_prolog_and_epilog_it_passes_jobs_that_overlap_and_stops_one_for_a_fault(slurm, node):
    (node.root / "in-jobs").touch()
    with ThreadPoolExecutor() as jobs:
        ran = jobs.map(lambda _: slurm.next_jobs_node(f"--nodelist={node.name}"), range(3))
        assert [*ran] == [node.name] * 3
    eventually(lambda: flags(slurm, node) == {"IDLE"})

    node.log_xid(1, 79)
    where = ("--output=/dev/null", f"--nodelist={node.name}")
    job = slurm.run("sbatch", "--parsable", *where, "--wrap", "touch ran")
    eventually(lambda: flags(slurm, node) == {"IDLE", "DRAIN"})
    assert (slurm.job_state(job), (slurm.folder / "ran").exists()) == ("PENDING", False)
    node.reboot()
    assert (node.check()[0], flags(slurm, node)) == (0, {"IDLE"})


def test_a_prolog_fails_for_no_trouble_of_its_own_and_not_past_the_budget(slurm, node):
    node.configure(deadline="3s")
    node.state.mkdir()
    with (node.state / "healthcheck.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert node.check() == (0, "unknown: another health check is still running\n")

    node.configure(deadline="30s")
    node.check()
    node.configure(scontrol=shutil.which("false"))
    assert node.check(**PROLOG) == (0, "ok: 3 GPUs\n")
    node.log_xid(0, 79)
    assert node.check(**PROLOG)[0] == 0, "Slurm would drain it, and count no budget"
    node.configure(drain=False)
    assert [node.check(**it)[0] for it in (PROLOG, EPILOG)] == [1, 1]
    node.configure(drian=True)
    assert [node.check(**it)[0] for it in (PROLOG, EPILOG, {})] == [0, 0, 2]


def test_an_incident_needs_only_the_printed_commands(slurm, node, agent, watch, chat, tmp_path):
    (tmp_path / "key").write_text("0123456789abcdef")
    name, port = node.name, closed_port()
    machine = Machine(tmp_path / name, name, 3)
    running = agent(machine, "--key-file=key", address=f"{slurm.addresses[name]}:{port}").ready()
    options = ("--quarantine", "--hold=1s", "--key-file=key", "--state-dir=state")
    watcher = watch(f"--node={name}", f"--exporter-port={port}", f"--notify={chat.url}", *options)
    eventually(lambda: watcher.states() == {name: "ok"})
    machine.log_xid(2, 79)
    message = chat.wait_for("drain for xid")

    shown = run_printed(message, "gpuvigil status")
    run_printed(shown.partition("next:")[2], "scontrol")
    eventually(lambda: "REBOOT_ISSUED" in flags(slurm, node))
    running.reboot()
    slurm.boot(name)

    chat.wait_for("xid ended")
    assert slurm.next_jobs_node(f"--nodelist={name}", "--immediate=30") == name
