"""The prolog and epilog, as slurmd runs them, through to the agent's page."""

import subprocess

from tests.support.command import ROOT
from tests.support.slurm import slurm_cluster
from tests.support.waiting import eventually

SCRIPT = ROOT / "deploy/slurm/gpuvigil-job-mapping"


def run(folder, step, job, gpus="0"):
    env = {
        "GPUVIGIL_JOB_MAPPING_DIR": str(folder),
        "SLURM_SCRIPT_CONTEXT": f"{step}_slurmd",
        "GPUVIGIL_HOST_ROOT": str(folder.parent),
        "SLURM_JOB_ID": str(job),
        "SLURM_JOB_GPUS": gpus,
    }
    return subprocess.Popen([SCRIPT], env=env, stderr=subprocess.DEVNULL)


def mapping(folder):
    return {it.name: sorted(it.read_text().split()) for it in folder.glob("[!.]*")}


def test_jobs_label_their_gpus(tmp_path, machine, agent):
    folder, hook = tmp_path / "mapping", tmp_path / "hook"
    hook.write_text(f"#!/bin/sh\nGPUVIGIL_JOB_MAPPING_DIR={folder} exec {SCRIPT}\n")
    hook.chmod(0o755)
    exporter = agent(machine, f"--hpc-job-mapping-dir={folder}").ready()

    def labels():
        rows = exporter.rows("DCGM_FI_DEV_GPU_TEMP")
        return {it["gpu"]: it["hpc_job"] for it, _ in rows if "hpc_job" in it}

    with slurm_cluster(1, f"Prolog={hook}", f"Epilog={hook}") as slurm:
        first, second = slurm.start_job("gpu1", gpus=2), slurm.start_job("gpu1")
        eventually(lambda: labels() == {"0": first, "1": first, "2": second})
        slurm.finish(first)
        eventually(lambda: labels() == {"2": second})
        assert slurm.drains() == {}


def test_jobs_that_share_a_gpu_lose_nothing(tmp_path):
    folder = tmp_path / "mapping"
    for step, jobs in (("prolog", [1, 11, 12, 21]), ("epilog", [1, 12])):
        assert [it.wait() for it in [run(folder, step, job) for job in jobs]] == [0] * len(jobs)
    assert mapping(folder) == {"0": ["11", "21"]}


def test_a_reboot_forgets_old_jobs(tmp_path):
    run(tmp_path, "prolog", 1, "0,1").wait()
    (tmp_path / ".boot").write_text("an earlier one\n")
    run(tmp_path, "prolog", 2, "1,../x,GPU-1").wait()
    assert mapping(tmp_path) == {"1": ["2"]}


def test_numbers_that_mig_has_shifted_label_nothing(tmp_path):
    for instance in ("gpu0/mig", "gpu10/mig/gi1", "gpu2/mig/gi7"):
        (tmp_path / "proc/driver/nvidia/capabilities" / instance).mkdir(parents=True)
    run(tmp_path / "mapping", "prolog", 5, "0,1,2,3").wait()
    assert mapping(tmp_path / "mapping") == {"0": ["5"], "1": ["5"]}


def test_it_never_fails_a_job(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file/mapping", "prolog", 1).wait() == 0
