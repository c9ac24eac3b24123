"""`gpuvigil test` as slurmd's Prolog."""

import pytest

from tests.support.command import GPUVIGIL, ROOT
from tests.support.nvml.machine import Machine
from tests.support.slurm import slurm_cluster
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_it_tests_the_jobs_gpus_and_only_a_failure_drains_the_node(tmp_path):
    machine, hook, command = Machine(tmp_path / "gpu1", gpus=4), tmp_path / "hook", tmp_path / "run"
    options = " ".join(machine.install_cuda())
    script = ROOT / "deploy/slurm/gpuvigil-test"
    hook.write_text(f"#!/bin/sh\nGPUVIGIL={command} GPUVIGIL_SYSLOG={tmp_path}/log exec {script}\n")
    command.write_text("#!/bin/sh\necho ImportError; exit 1\n")
    for program in (hook, command):
        program.chmod(0o755)

    def opened():
        return [gpu for gpu in range(4) if machine.calls(f"context{gpu}")]

    with slurm_cluster(1, f"Prolog={hook}", gpus=4) as slurm:
        slurm.finish(slurm.start_job("gpu1"))
        command.write_text(f'#!/bin/sh\nFAKE_NVML={machine.root} exec {GPUVIGIL} "$@" {options}\n')
        # The device files run the other way, so Slurm's number could mean two GPUs.
        slurm.finish(slurm.start_job("gpu1"))
        assert opened() == []
        for gpu in range(4):
            machine.set(gpu, minor=gpu)
        machine.set(1, host_speed=5)
        machine.set(2, stuck_bit=1)
        running = slurm.start_job("gpu1", gpus=2)
        assert (opened(), slurm.drains()) == ([0, 1], {})
        job = slurm.run("sbatch", "--parsable", "--gres=gpu:1", "--output=/dev/null", "--wrap=true")
        assert eventually(slurm.drains) == {"gpu1": "Prolog error"}
        assert (opened(), slurm.finish(running)) == ([0, 1, 2], "COMPLETED")
        slurm.run("scancel", job)
