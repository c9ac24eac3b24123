"""The agent beside nvidia-smi on a real GPU. Nothing here changes the GPU.

Run `pytest -m gpu -s` to see the time and memory that the agent takes there.
"""

import csv
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from gpuvigil.core.checks import signals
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
CHECK_FIELDS = {
    signals.PCIE_WIDTH: "pcie.link.width.current",
    signals.PCIE_MAX_GEN: "pcie.link.gen.max",
    signals.MAX_SM_CLOCK: "clocks.max.sm",
    signals.POWER_LIMIT: "enforced.power.limit",
    signals.ECC_MODE: "ecc.mode.current",
    signals.ECC_CORRECTED: "ecc.errors.corrected.volatile.total",
    signals.ECC_UNCORRECTED: "ecc.errors.uncorrected.volatile.total",
    signals.REMAP_PENDING: "remapped_rows.pending",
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


def test_it_reports_the_serial_that_nvidia_smi_reads(running):
    told = {
        it["uuid"]: it["serial"] for it in nvidia_smi("uuid", "serial") if "N/A" not in it["serial"]
    }
    assert {it["uuid"]: it["serial"] for it in running.report()["gpus"] if it["serial"]} == told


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


def test_the_checks_read_what_nvidia_smi_reads_and_find_no_fault(running):
    running.sample(5)
    gpus = {gpu.uuid: gpu for gpu in running.gpus().values()}
    for told in nvidia_smi("uuid", *CHECK_FIELDS.values()):
        for field, name in CHECK_FIELDS.items():
            text = {"Yes": "1", "No": "0", "Enabled": "1", "Disabled": "0"}.get(
                told[name], told[name]
            )
            expected = None if "N/A" in text else pytest.approx(float(text), abs=0.5)
            assert gpus[told["uuid"]].values.get(field) == expected, field
    (node,) = audit(running.target).nodes.values()
    print("not judged:", node["checks_skipped"], "found:", node["checks"])
    assert [it for it in node["checks"] if it["severity"] == "failed"] == []
    assert not {"pcie-width", "pcie-errors", "thermal-slowdown"} & set(node["checks_skipped"])


def test_links_and_the_fabric_and_sram_agree_with_nvidia_smi(running):
    def smi(*args):
        return subprocess.run(
            ["nvidia-smi", *args], capture_output=True, text=True, timeout=60
        ).stdout

    running.sample(5)
    traits = running.report()["checks"]["traits"].get("nvlink-down", {})
    for index, gpu in running.gpus().items():
        links, query = smi("nvlink", "--status", "-i", gpu.uuid), smi("-q", "-i", gpu.uuid)
        if re.search(r"Link 0: (\d|<sleep)", links):
            assert gpu.values[signals.NVLINK_STATE] in (1, 2)
        if str(index) in traits:
            assert traits[str(index)]["value"] == len(re.findall(r"Link \d+: (?:\d|<sleep)", links))
        is_registered = re.search(r"Fabric\s+State +: Completed\s+Status +: Success", query)
        assert (gpu.values.get(signals.FABRIC_STATUS) == 3) == bool(is_registered)
        for field, name in (
            (signals.SRAM_EXCEEDED, "SRAM Threshold Exceeded"),
            (signals.UNREPAIRABLE, "Unrepairable Memory"),
        ):
            if field in gpu.values and (told := re.search(rf"{name} +: (Yes|No)", query)):
                assert gpu.values[field] == (told[1] == "Yes")


def test_an_idle_gpu_passes_the_quick_test(running):
    done = gpuvigil("test", "--require-all", f"--state-dir={running.state}")
    print(done.out)
    assert (done.code, "copy-from-host" in done.out) == (0, True)
