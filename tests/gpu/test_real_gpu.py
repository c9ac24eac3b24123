"""The agent beside nvidia-smi on a real GPU. Nothing here changes the GPU.

Run `pytest -m gpu -s` to see the time and memory that the agent takes there.
"""

import csv
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.agent import Agent, pss_mib
from tests.support.command import audit, gpuvigil

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]

# nvidia-smi's name for each, and by how much two readings a moment apart may differ.
FIELDS = {
    "DCGM_FI_DEV_GPU_TEMP": ("temperature.gpu", 5),
    "DCGM_FI_DEV_MEMORY_TEMP": ("temperature.memory", 5),
    "DCGM_FI_DEV_POWER_USAGE": ("power.draw", 50),
    "DCGM_FI_DEV_MEM_CLOCK": ("clocks.mem", 0),
    "DCGM_FI_DEV_GPU_UTIL": ("utilization.gpu", 20),
    "DCGM_FI_DEV_FB_USED": ("memory.used", 2),
    "DCGM_FI_DEV_FB_FREE": ("memory.free", 2),
    "DCGM_FI_DEV_FB_RESERVED": ("memory.reserved", 2),
}


def nvidia_smi(*names):
    command = ["nvidia-smi", f"--query-gpu={','.join(names)}", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
    return list(csv.DictReader(lines, names, skipinitialspace=True))


@pytest.fixture
def running(tmp_path):
    listed = shutil.which("nvidia-smi") and subprocess.run(
        ["nvidia-smi", "-L"], capture_output=True
    )
    if not listed or listed.returncode:
        pytest.skip("there is no GPU here")
    uuids = [gpu["uuid"] for gpu in nvidia_smi("uuid")]
    host = SimpleNamespace(root=tmp_path, env={}, kernel_log="/dev/kmsg", uuids=uuids)
    with Agent(host, "--host-root=/", "-c", "1000", "--deadline=10s") as agent:
        yield agent.ready()


def test_it_reads_what_nvidia_smi_reads_on_an_idle_gpu(running):
    running.sample()
    gpus = {gpu.uuid: gpu for gpu in running.gpus().values()}
    for told in nvidia_smi("uuid", "name", "pci.bus_id", *(name for name, _ in FIELDS.values())):
        gpu = gpus[told["uuid"]]
        assert (gpu.model, gpu.pci) == (told["name"], told["pci.bus_id"][-12:].lower())
        for field, (name, slack) in FIELDS.items():
            if "N/A" not in told[name] and not gpu.instances:
                assert gpu.values[field] == pytest.approx(float(told[name]), abs=slack), field
    assert running.rows("gpuvigil_agent_field_failed") == []
    assert audit(running.target, f"--expect-gpus={len(gpus)}").code == 0


def test_it_lets_go_of_the_real_driver(running):
    assert gpuvigil("pause", f"--state-dir={running.state}").code == 0
    assert running.workers() == []
    assert gpuvigil("resume", f"--state-dir={running.state}").code == 0
    running.ready()


def test_the_real_library_does_not_make_it_grow(running):
    def used():
        return pss_mib(running.process.pid, *running.workers())

    running.sample(20)
    early = used()
    running.sample(100)
    assert used() - early < 2
