"""`watch --remediate` on real Slurm, with real agents."""

import json

import pytest

from tests.support.command import gpuvigil
from tests.support.nvml.machine import Machine
from tests.support.servers import closed_port
from tests.support.slurm import slurm_cluster
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


class Site:
    def __init__(self, slurm, agent, watch, folder):
        self.slurm, self._watch, self._log, port = slurm, watch, folder / "reboots", closed_port()
        (folder / "key").write_text("0123456789abcdef\n")
        self.options = ("--key-file=key", f"--exporter-port={port}", "--state-dir=state")
        address = f"{slurm.addresses['gpu1']}:{port}"
        self.agent = agent(Machine(folder / "gpu1", "gpu1", 2), "--key-file=key", address=address)

    def watch(self, *args):
        watcher = self._watch(
            "--quarantine", "--remediate", "--hold=1s", "--interval=1s", *self.options, *args
        )
        eventually(lambda: watcher.metric("acting") and watcher.metric("sweeps_total"))
        return watcher

    def reboots(self):
        return self._log.read_text().count("\n") if self._log.exists() else 0

    def boot(self):
        self.agent.reboot()
        self.slurm.boot("gpu1")

    def reaches(self, step, words=""):
        def is_there():
            status = json.loads(
                gpuvigil("status", "--format=json", "--state-dir=state", "--platform=slurm").out
            )
            return any(
                it["step"] == step and words in it["detail"] for it in status["remediations"][-1:]
            )

        eventually(is_there, 120)


@pytest.fixture
def site(request, agent, watch, tmp_path, monkeypatch):
    (program := tmp_path / "reboot").write_text(f"#!/bin/sh\necho >>{tmp_path}/reboots\n")
    program.chmod(0o755)
    settings = [
        it.format(program)
        for it in getattr(request, "param", ["RebootProgram={}", "ResumeTimeout=600"])
    ]
    with slurm_cluster(1, *settings, gpus=2) as slurm:
        for name, value in slurm.env.items():
            monkeypatch.setenv(name, value)
        yield Site(slurm, agent, watch, tmp_path)


def test_the_whole_way_with_a_crash_at_each_step(site, tmp_path):
    (tmp_path / "test").write_text("until [ -e passes ]; do sleep 0.1; done")
    options = "--reset-command=false {gpu}", "--test-command=sh test"
    slurm, watcher = site.slurm, site.watch(*options)
    job = slurm.start_job("gpu1")
    site.agent.machine.log_xid(0, 119)
    site.reaches("draining", f"still run: {job}")
    watcher.kill()
    watcher = site.watch(*options)
    assert (site.reboots(), slurm.finish(job)) == (0, "COMPLETED")
    assert "--reset-command failed" in watcher.wait_for(action="rebooting")["detail"]
    eventually(site.reboots)
    watcher.kill()
    watcher = site.watch(*options)
    site.boot()
    site.reaches("testing", "--test-command is running")
    watcher.kill()
    site.watch(*options).sweep(4)
    assert slurm.record("gpu1").state == {"IDLE", "DRAIN"}
    (tmp_path / "passes").touch()
    eventually(lambda: slurm.state("gpu1") == "idle")
    assert (site.reboots(), slurm.next_jobs_node()) == (1, "gpu1")


@pytest.mark.parametrize(
    "site",
    [["RebootProgram={}", "ResumeTimeout=2", f"ReturnToService={it}"] for it in (0, 2)],
    indirect=True,
)
def test_a_node_that_outlasts_slurms_timeout_returns_and_one_that_outlasts_ours_does_not(
    site, tmp_path
):
    (tmp_path / "test").write_text("until [ -e passes ]; do sleep 0.1; done")
    slurm, watcher = site.slurm, site.watch("--test-command=sh test")
    site.agent.machine.log_xid(0, 79)
    eventually(site.reboots)
    slurm.power_off("gpu1")
    eventually(lambda: "timed out" in slurm.record("gpu1").reason, 120)
    eventually(lambda: slurm.record("gpu1").state >= {"DOWN", "DRAIN"})
    site.boot()
    site.reaches("testing", "--test-command is running")
    assert "DRAIN" in slurm.record("gpu1").state
    (tmp_path / "passes").touch()
    eventually(lambda: slurm.state("gpu1") == "idle")

    watcher.kill()
    watcher = site.watch("--reboot-timeout=15s")
    site.agent.machine.log_xid(1, 79)
    site.reaches("needs-person", "rebooting did not end")
    site.boot()
    failed = gpuvigil("remediate", "gpu1", *site.options, "--test-command=false")
    assert (failed.code, "--test-command failed" in failed.out) == (1, True), failed.err
    watcher.sweep(4)
    assert ([*slurm.drains()], site.reboots()) == (["gpu1"], 2)


@pytest.mark.parametrize("site", [[]], indirect=True)
def test_a_reboot_that_slurm_refuses_and_a_person_who_takes_over(site):
    slurm, _ = site.slurm, site.watch()
    site.agent.machine.log_xid(0, 79)
    site.reaches("needs-person", "RebootProgram isn't defined")
    assert gpuvigil("release", "gpu1", "--state-dir=state", "--platform=slurm").code == 0
    job = slurm.start_job("gpu1")
    site.agent.machine.log_xid(1, 79)
    site.reaches("draining", job)
    slurm.update("gpu1", State="DRAIN", Reason="mine now")
    site.reaches("needs-person", "mine now")
    slurm.finish(job)
