"""`gpuvigil-healthcheck`, as slurmd calls it and by hand."""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from gpuvigil.node.one_shot import start_of
from gpuvigil.platforms.slurm.self_drainer import LOCK
from gpuvigil.sim.gpu import gpus_of
from tests.support import servers
from tests.support.command import ROOT, gpuvigil
from tests.support.healthcheck import HEALTHCHECK, Node
from tests.support.nvml.machine import HANG, REMAP_FAILURE
from tests.support.slurm import slurm_cluster, using
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("slurm-healthcheck")

# All nodes share this host. This gives each its own GPUs, and lets a test say when it is checked.
HOOK = """#!/bin/sh
node={nodes}/$SLURMD_NODENAME
[ -e "$node/go" ] && /bin/mv "$node/go" "$node/going" || exit 0
export GPUVIGIL_HEALTHCHECK_SETTINGS=$node/settings.toml GPUVIGIL_HEALTHCHECK_SYSLOG=$node/log
FAKE_NVML=$node {program} >"$node/out" 2>&1
echo $? >"$node/code.new" && /bin/mv "$node/code.new" "$node/code"
"""


def by_slurmd(*nodes):
    """Return the exit code and the output of each node's next check."""
    for node in nodes:
        (node.root / "code").unlink(missing_ok=True)
    for node in nodes:
        (node.root / "go").touch()
    eventually(lambda: all((node.root / "code").exists() for node in nodes), 120)
    return [(int((it.root / "code").read_text()), (it.root / "out").read_text()) for it in nodes]


@pytest.fixture(scope="module")
def checked_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthcheck")
    (folder / "hook").write_text(HOOK.format(nodes=folder / "nodes", program=HEALTHCHECK))
    (folder / "hook").chmod(0o755)
    # With a check each second, slurmctld never finds time to ping a node that is undrained.
    settings = (f"HealthCheckProgram={folder}/hook", "HealthCheckInterval=2")
    with slurm_cluster(18, *settings, gpus=2) as slurm:
        yield slurm, folder / "nodes"


@pytest.fixture
def slurm(checked_cluster, monkeypatch):
    with using(checked_cluster[0], monkeypatch) as slurm:
        yield slurm


@pytest.fixture
def slurm_node(slurm, checked_cluster):
    folder = checked_cluster[1]
    yield lambda name, **settings: Node(folder / name, slurm, drain=True, **settings)
    shutil.rmtree(folder)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "gpu1")


def test_slurmd_drains_and_undrains_through_it(slurm, slurm_node):
    first = slurm_node("gpu1")
    nodes = first, slurm_node("gpu2")
    slurm.update("gpu2", State="DRAIN", Reason="new fans")
    running = slurm.start_job("gpu1")
    assert by_slurmd(*nodes) == [(0, "ok: 2 GPUs\n")] * 2

    for node in nodes:
        node.log_xid(1, 79, "$(touch injected); Kill task failed")
    (first_code, _), (second_code, second_said) = by_slurmd(*nodes)
    assert (first_code, second_code, "new fans" in second_said) == (1, 1, True)
    assert slurm.drains()["gpu1"].startswith("gpuvigil: xid 79 @19:00 (v2 healthcheck ")
    assert (slurm.state("gpu1"), slurm.job_state(running)) == ("draining", "RUNNING")
    assert slurm.next_jobs_node("--exclude=gpu[4-18]") == "gpu3"
    assert slurm.finish(running) == "COMPLETED"

    assert first.check()[0] == 1, "a GPU that answers again is no proof"
    for node in nodes:
        node.reboot()
    shutil.rmtree(first.state)  # As on a node with no disk.
    assert [code for code, _ in by_slurmd(*nodes)] == [0, 0]
    assert slurm.drains() == {"gpu2": "new fans"}
    assert slurm.next_jobs_node("--nodelist=gpu1") == "gpu1"


@pytest.mark.slow
def test_a_fault_on_all_nodes_keeps_to_the_budget(slurm, slurm_node, tmp_path):
    # A slow drain, so that every node would count before any other had drained.
    slow = tmp_path / "scontrol"
    scontrol = shutil.which("scontrol")
    slow.write_text(f'#!/bin/sh\n[ "$1" != update ] || sleep 1\nexec {scontrol} "$@"\n')
    slow.chmod(0o755)
    nodes = [slurm_node(name, max_quarantine_percent=12, scontrol=slow) for name in slurm.names]
    for node in nodes:
        node.set_field(0, REMAP_FAILURE, 1)
    before = len(slurm.drains_ever())
    results = by_slurmd(*nodes)

    assert [code for code, _ in results] == [1] * 18
    assert len(slurm.drains()) == len(slurm.drains_ever()) - before == 2
    assert sum("only 2 nodes may be in quarantine" in said for _, said in results) == 16
    assert LOCK not in slurm.run("scontrol", "show", "reservation")


def test_a_policy_gives_xids_and_a_partitions_budget(slurm, slurm_node, tmp_path):
    pool = "{name: all, match: {partition: gpu}, budgets: {quarantine: 1}}"
    policy = tmp_path / "policy.yaml"
    policy.write_text(
        f"version: 1\nxids: {{fatal: [13]}}\nbudgets: {{quarantine: 9}}\npools: [{pool}]"
    )
    first, second = (slurm_node(name, policy=policy) for name in ("gpu1", "gpu2"))
    for node in (first, second):
        node.check()
        node.log_xid(0, 13)
    assert "drained the node" in first.check()[1]
    assert "only 1 node of the pool all may be in quarantine" in second.check()[1]


def test_the_hold_a_pause_and_a_release(slurm, slurm_node):
    node = slurm_node("gpu1", hold="1h")
    state = f"--state-dir={node.state}"
    node.check()
    node.log_xid(0, 79)
    gpuvigil("pause", state)
    sessions = len(node.calls("init"))
    code, said = node.check()
    assert (code, "`gpuvigil pause` is active" in said) == (1, True)
    assert (slurm.drains(), len(node.calls("init"))) == ({}, sessions)

    gpuvigil("resume", state)
    assert "drained the node" in node.check()[1]
    node.reboot()
    code, said = node.check()
    assert (code, "stayed healthy" in said, [*slurm.drains()]) == (1, True, ["gpu1"])

    node.log_xid(1, 79)
    node.check()
    assert "and 1 more" in slurm.drains()["gpu1"]
    assert gpuvigil("release", "gpu1", state).code == 0
    code, said = node.check()
    assert (code, slurm.drains()) == (0, {})
    assert said.startswith("ok: 2 GPUs; fault-released: GPU 1 (")


def test_it_ends_when_nvml_hangs_and_drains_nothing(slurm, slurm_node):
    node = slurm_node("gpu1", deadline="1s")
    node.misbehave(HANG)
    code, said = node.check()
    assert (code, said.startswith("unknown: ")) == (0, True)
    assert (slurm.drains(), node.holders()) == ({}, [])


def test_without_leave_it_only_tells_its_caller(node):
    """As under NHC. No Slurm is in reach here."""
    node.log_xid(0, 79)
    assert node.check()[0] == 0, "an XID from before the first check may be long mended"
    node.log_xid(0, 31)
    assert node.check()[0] == 0
    node.log_xid(0, 79, "\x1b[2J")
    code, said = node.check()
    assert (code, said.startswith("faulty: xid: GPU 0 (GPU-")) == (1, True)
    assert "\x1b" not in said
    node.unload_module()
    assert node.check()[0] == 1, "missing data clears nothing"


def test_an_unread_kernel_log_is_not_ok(node):
    node.kernel_log.unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind("syslog")
        code, said = node.check()
        logged = syslog.recv(1024, socket.MSG_DONTWAIT)
    assert (code, said.startswith("unknown: ") and "ok" not in said.split()) == (0, True)
    assert b"gpuvigil-healthcheck: unknown: faults-unknown: cannot read the kernel log" in logged


def test_a_worker_that_cannot_be_killed_is_a_fault_and_gets_no_company(node):
    node.state.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stuck:
        stuck_worker = {"pid": stuck.pid, "start": start_of(stuck.pid), "killed_at": 0}
        memory = {"version": 1, "cases": {}, "straggler": stuck_worker}
        (node.state / "healthcheck.json").write_text(json.dumps(memory))
        code, said = node.check()
    assert (code, "faulty: driver-hung" in said, node.calls("init")) == (1, True, [])
    assert node.check() == (0, "ok: 2 GPUs\n")


def test_it_repairs_the_exporter(node, serve, tmp_path):
    restarted = tmp_path / "restarted"
    frozen, live = (servers.live(gpus=gpus_of("gpu1", 2)) for _ in range(2))
    page = frozen()
    exporter = serve(lambda *_: live() if restarted.exists() else page)
    node.configure(
        repair=True,
        exporter=exporter.target,
        collect_interval="200ms",
        restart_command=f"touch {restarted}",
    )
    assert node.check() == (0, "ok: 2 GPUs\n")

    def attempts():
        status = gpuvigil("status", "--platform=local", "--format=json", "--state-dir", node.state)
        return [(it["code"], it["outcome"]) for it in json.loads(status.out)["attempts"]]

    eventually(restarted.exists)
    eventually(lambda: attempts() == [("exporter-frozen", "cured")])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("drain = yes", "line 1"),
        ('drain = "true"', "Expected `bool`, got `str` - at `drain`"),
        ("drian = true", "unknown field `drian`"),
        ("hold = 300", "give a unit"),
        ('deadline = "1m"', "at most 30s"),
        ('state_dir = "state"', "not an absolute path"),
        ("version = 2\nnew = 1", "has version 2"),
    ],
)
def test_bad_settings_are_named(node, text, said):
    (node.root / "settings.toml").write_text(text)
    code, out = node.check()
    assert (code, said in out, "settings.toml" in out) == (2, True, True), out


def test_the_shipped_settings_as_windows_saves_them(slurm, slurm_node):
    node = slurm_node("gpu1")
    places = ("host_root", "kernel_log", "state_dir", "slurm_conf", "scontrol")
    text = Path(ROOT, "deploy/slurm/healthcheck.toml").read_text()
    text += "".join(f'{key} = "{node.settings[key]}"\n' for key in places)
    (node.root / "settings.toml").write_text(text, "utf-8-sig", newline="\r\n")
    node.set_field(0, REMAP_FAILURE, 1)
    assert node.check()[0] == 1
    assert slurm.drains()["gpu1"].startswith("gpuvigil: memory @18:00")


def test_a_fault_in_a_log_that_was_rotated_between_two_checks(node):
    node.log("usb 1-1: new device")
    assert node.check()[0] == 0
    node.log_xid(1, 119)
    node.kernel_log.rename(node.root / "kern.log.1")
    node.log("usb 1-1: gone")
    code, said = node.check()
    assert (code, "XID 119" in said) == (1, True)


def test_a_release_covers_what_came_before_it_whatever_its_clock(node):
    node.log_xid(0, 119)
    assert node.check()[1].startswith("unknown: faults-unknown")
    next_year = {"version": 2, "released": {"gpu1": time.time() + 365 * 86_400}}
    (node.state / "ledger.json").write_text(json.dumps(next_year))
    assert node.check() == (0, "ok: 2 GPUs\n")
    node.log_xid(1, 79)
    assert [node.check()[0] for _ in range(2)] == [1, 1]


@pytest.mark.slow
def test_a_failed_check_drains_even_if_the_node_has_no_disk(slurm, slurm_node):
    node = slurm_node("gpu1")
    assert node.check()[0] == 0
    node.set(1, links_down=4)
    assert [node.check()[0] for _ in range(3)] == [0, 0, 1]
    assert slurm.drains()["gpu1"].startswith("gpuvigil: nvlink-down@19:00 (v2 healthcheck ")
    node.reboot()
    node.set_uptime(30)
    shutil.rmtree(node.state)
    assert (node.check()[0], [*slurm.drains()]) == (1, ["gpu1"])
    node.set(1, links_down=0)
    node.check()
    assert slurm.drains() == {}
