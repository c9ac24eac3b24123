"""The agent in dcgm-exporter's place."""

import gzip
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuvigil.core.checks.registry import SIGNALS
from gpuvigil.formats.metrics.rows import name_of, read_row
from gpuvigil.node.agent.metrics.field_selection import nvml_sources
from tests.support.command import ROOT, audit, gpuvigil
from tests.support.nvml.machine import VERSION, Machine
from tests.support.prometheus import job, prometheus, query
from tests.support.waiting import eventually

# What the fake's readings come to in DCGM's units. A batched field reads as its NVML id.
DEFAULTS = {
    "DEV_SM_CLOCK": "1980",
    "DEV_MEM_CLOCK": "2619",
    "DEV_MEMORY_TEMP": "47",
    "DEV_GPU_TEMP": "40",
    "DEV_POWER_USAGE": "71.500000",
    "DEV_TOTAL_ENERGY_CONSUMPTION": r"\d{5,}",
    "DEV_PCIE_REPLAY_COUNTER": "3",
    "DEV_GPU_UTIL": "91",
    "DEV_MEM_COPY_UTIL": "54",
    "DEV_ENC_UTIL": "6",
    "DEV_DEC_UTIL": "7",
    "DEV_XID_ERRORS": "0",
    "DEV_FB_FREE": "60750",
    "DEV_FB_USED": "20250",
    "DEV_FB_RESERVED": "559",
    "DEV_NVLINK_BANDWIDTH_TOTAL": r"[2-7]\d{3}",
    "DEV_VGPU_LICENSE_STATUS": "0",
    "DEV_UNCORRECTABLE_REMAPPED_ROWS": "143",
    "DEV_CORRECTABLE_REMAPPED_ROWS": "142",
    "DEV_ROW_REMAP_FAILURE": "0",
    "PROF_GR_ENGINE_ACTIVE": "0.510000",
    "PROF_PIPE_TENSOR_ACTIVE": "0.550000",
    "PROF_DRAM_ACTIVE": "0.600000",
    "PROF_PCIE_TX_BYTES": str(70 << 20),
    "PROF_PCIE_RX_BYTES": str(71 << 20),
}
OTHERS = {
    "VIDEO_CLOCK": 1755,
    "MAX_SM_CLOCK": 2100,
    "APP_SM_CLOCK": 1900,
    "SLOWDOWN_TEMP": 89,
    "SHUTDOWN_TEMP": 92,
    "GPU_MAX_OP_TEMP": 87,
    "MEM_MAX_OP_TEMP": 95,
    "POWER_USAGE_INSTANT": 72.25,
    "POWER_MGMT_LIMIT": 700,
    "ENFORCED_POWER_LIMIT": 650,
    "PCIE_LINK_GEN": 4,
    "PCIE_MAX_LINK_WIDTH": 16,
    "FB_TOTAL": 81559,
    "FB_USED_PERCENT": 0.25,
    "BAR1_USED": 2,
    "POWER_VIOLATION": 74,
    "ECC_DBE_AGG_TOTAL": 6,
    "COUNT": 1,
    "PSTATE": 2,
    "FABRIC_MANAGER_STATUS": 4,
    "VGPU_LICENSE_STATUS": 1,
    "CLOCK_THROTTLE_REASONS": 36,
}


@pytest.fixture
def one(tmp_path):
    return Machine(tmp_path / "one", gpus=1)


def dcgm_lines(running):
    return [line for line in running.text().splitlines() if line.startswith("DCGM_")]


def test_the_default_fields_in_dcgm_exporters_form(one, agent):
    running = agent(one).ready()
    lines = dcgm_lines(running)[: len(DEFAULTS)]
    assert [name_of(line) for line in lines] == [f"DCGM_FI_{name}" for name in DEFAULTS]
    assert {name_of(line) for line in dcgm_lines(running)[len(DEFAULTS) :]} < SIGNALS
    for line, value in zip(lines, DEFAULTS.values(), strict=True):
        assert re.fullmatch(value, line.rpartition(" ")[2]), line
    assert lines[0] == (
        f'DCGM_FI_DEV_SM_CLOCK{{gpu="0",UUID="{one.uuids[0]}",pci_bus_id="00000000:18:00.0",'
        'device="nvidia0",modelName="NVIDIA H100 80GB HBM3",Hostname="node-a",'
        f'DCGM_FI_DRIVER_VERSION="{VERSION}"}} 1980'
    )
    assert lines[11].endswith(',err_code="0",err_msg="No Error"} 0')
    packed = running.request("/metrics", {"Accept-Encoding": "deflate, gzip"})
    assert packed.headers["Content-Encoding"] == "gzip"
    assert re.search(
        rb"^# HELP DCGM.*process=\"worker\"} \d+\n$", gzip.decompress(packed.body), re.S
    )
    assert running.request("/metrics", {"Accept-Encoding": "gzip;q=0"}).body.startswith(b"#")


def test_names_types_and_labels_are_those_of_a_real_page(one, agent, samples):
    def shape(text):
        labels = {name_of(it): [*read_row(it)[0]] for it in text.splitlines() if it[:1] == "D"}
        return {
            name: (kind, labels[name]) for name, kind in re.findall(r"# TYPE (D\w+) (\w+)", text)
        }

    real = shape((samples / "metrics/l4-idle.prom").read_text())
    assert len(real) > 20
    assert real.items() <= shape(agent(one).ready().text()).items()


def test_every_field_that_nvml_can_give(one, agent):
    sources = nvml_sources().values()
    rows = [f"{it.field}, {'label' if it.is_text else 'gauge'}, x" for it in sources]
    needs_dcgm = ["DCGM_EXP_GPU_HEALTH_STATUS", "DCGM_FI_DEV_PCIE_TX_THROUGHPUT"]
    rows += [f"{name}, gauge, x" for name in (*needs_dcgm, "DCGM_EXP_CLOCK_EVENTS_COUNT")]
    Path("all.csv").write_text("\n".join(rows))
    one.set(licensed=1, fabric_status=999)
    one.set(0, clock_events=36, generation=4)
    running = agent(one, "-f", "all.csv").ready()
    values = running.gpus()[0].values
    # The fake is an H100, which lacks the counters of NVLink 5.
    numbers = {it.field for it in sources if not it.is_text and "NVLINK_COUNT" not in it.field}
    assert values.keys() == numbers
    assert {name: values[f"DCGM_FI_DEV_{name}"] for name in OTHERS} == OTHERS
    labels, _ = running.rows("DCGM_FI_DEV_COUNT")[0]
    assert [*labels][6:] == sorted(it.field for it in sources if it.is_text)
    assert (labels["DCGM_FI_DEV_BRAND"], labels["DCGM_FI_DEV_ECC_INFOROM_VER"]) == ("NVIDIA", "1.1")
    events = running.rows("DCGM_EXP_CLOCK_EVENTS_COUNT")
    assert [labels["clock_event"] for labels, _ in events] == ["power_cap", "sw_thermal"]
    assert [running.log.count(name) for name in needs_dcgm] == [1, 1]
    assert not any(name in running.text() for name in needs_dcgm)


def test_mig_instances(tmp_path, agent):
    machine = Machine(tmp_path / "mig", gpus=2)
    machine.set(1, mig=2)
    running = agent(machine).ready()

    def column(field):
        return [(it["gpu"], it.get("GPU_I_ID"), value) for it, value in running.rows(field)]

    assert column("DCGM_FI_DEV_FB_USED") == [("0", None, 20250), ("1", "7", 100), ("1", "8", 200)]
    assert column("DCGM_FI_DEV_GPU_TEMP") == [("0", None, 40), ("1", "7", 41), ("1", "8", 41)]
    assert column("DCGM_FI_DEV_GPU_UTIL") == [("0", None, 91)]
    assert [it[2] for it in column("DCGM_FI_PROF_GR_ENGINE_ACTIVE")] == [0.51, 0.58, 0.59]
    labels, _ = running.rows("DCGM_FI_DEV_FB_USED")[1]
    assert [*labels.items()][5:8] == [
        ("GPU_I_PROFILE", "1g.10gb"),
        ("GPU_I_ID", "7"),
        ("Hostname", "node-a"),
    ]
    assert audit(running.target).code == 0
    running.stop()
    running = agent(machine, "-d", "g:1").ready(1)
    assert column("DCGM_FI_DEV_FB_USED") == [("1", None, 20250)]
    assert running.report()["expected"] is None


def test_dcgm_exporters_flags_and_variables(one, agent):
    Path("old.csv").write_text("dcgm_gpu_temp, gauge, a \\ b\nDCGM_FI_DEV_GPU_UTIL_RATIO,gauge\n")
    one.set(model='An "odd" \\ model')
    env = {
        "DCGM_EXPORTER_COLLECTORS": "old.csv",
        "DCGM_EXPORTER_KUBERNETES": "true",
        "DCGM_EXPORTER_USE_OLD_NAMESPACE": "1",
        "DCGM_REMOTE_HOSTENGINE_INFO": "nvidia-dcgm:5555",
    }
    flags = ("-k=false", "-rbmn", "-collect-interval=100", "--enable-pprof", "--log-format", "json")
    running = agent(one, *flags, "--host-label=hostname", env=env).ready()
    ((labels, value),) = running.rows("dcgm_gpu_temp")
    assert [*labels] == ["gpu", "uuid", "pci_bus_id", "device", "modelName", "hostname"]
    assert (labels["modelName"], value) == ('An-"odd"-\\-model', 40)
    assert running.rows("DCGM_FI_DEV_GPU_UTIL_RATIO")[0][1] == 91
    assert running.report()["interval"] == 0.1
    said = [json.loads(line)["msg"] for line in running.log.splitlines()]
    assert [it.split()[0] for it in said if "no effect" in it] == [
        "DCGM_REMOTE_HOSTENGINE_INFO",
        "--enable-pprof",
    ]
    assert "kubelet" not in running.log


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-f", "none.csv"], "cannot read none.csv"),
        (["-f", "only-dcgm.csv"], "no metric that NVML can give"),
        (["-d", "gpu0"], "--devices"),
        (["-c", "soon"], "not a duration"),
        (["-a", "9400"], "HOST:PORT"),
        (["--key-file", "short"], "at least 16 characters"),
        (["--fatal-xids", "13", "--harmless-xids", "13"], "in both"),
        (["--web-systemd-socket"], "no socket"),
    ],
)
def test_bad_options(arguments, cause):
    Path("only-dcgm.csv").write_text("DCGM_EXP_GPU_HEALTH_STATUS, gauge, x")
    Path("short").write_text("secret\n")
    result = gpuvigil("agent", "-a", "127.0.0.1:0", *arguments)
    assert result.code == 2
    assert cause in result.err


def test_promtool_objects_only_to_dcgms_names(machine, agent):
    machine.set(1, mig=2)
    running = agent(machine).ready()
    machine.log_xid(2, 119)
    eventually(running.faults)
    promtool = shutil.which("promtool") or ROOT / ".tools/debian/usr/bin/promtool"
    done = subprocess.run(
        [promtool, "check", "metrics"], input=running.text(), text=True, capture_output=True
    )
    objections = (done.stdout + done.stderr).splitlines()
    assert objections
    assert all(line.startswith("DCGM_FI_") for line in objections), objections


def test_prometheus_scrapes_it_and_the_audit_passes(machine, agent, tmp_path):
    running = agent(machine).ready()
    with prometheus(tmp_path, [job("gpus", running.target)]) as (url, _):
        assert len(query(url, "DCGM_FI_DEV_POWER_USAGE")) == 8
        result = audit(running.target, "--prometheus", url, "--strict")
    assert result.code == 0
    assert result.report["gpus"] == {"expected": 8, "exported": 8, "fresh": 8, "scraped": 8}
