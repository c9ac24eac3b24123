"""Recorded output of real GPUs and NICs. It is kept beside the repository."""

import json
import re
from pathlib import Path

import pytest

from gpuvigil.core.checks import signals as s
from gpuvigil.core.checks.sample import Part
from gpuvigil.core.model.scrape import GPU_UTIL, POWER, ROW_REMAP_FAILURE
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP
from gpuvigil.node.sysfs.ports import read_ports
from tests.support.checks import Checked, State
from tests.support.command import audit

NUMBERS = {
    s.PCIE_MAX_GEN: r"PCIe Generation\s+Max",
    s.PCIE_GEN: r"PCIe Generation\s+Max.*\s+Current",
    s.PCIE_MAX_WIDTH: r"Link Width\s+Max",
    s.PCIE_WIDTH: r"Link Width\s+Max.*\s+Current",
    s.PCIE_REPLAYS: "Replays Since Reset",
    GPU_UTIL: r"Utilization\s+Gpu",
    GPU_TEMP: "GPU Current Temp",
    s.MEMORY_TEMP: "Memory Current Temp",
    s.SLOWDOWN_TEMP: "GPU Slowdown Temp",
    POWER: "Power Draw",
    s.SM_CLOCK: r"\n    Clocks\s+Graphics.*\s+SM",
    s.MAX_SM_CLOCK: r"Max Clocks\s+Graphics.*\s+SM",
    s.ECC_CORRECTED: "DRAM Correctable",
    s.ECC_UNCORRECTED: "DRAM Uncorrectable",
    s.REMAPPED_ROWS: "Uncorrectable Error",
    s.FULL_BANKS: r"\n\s+None",
}
FLAGS = {
    s.REMAP_PENDING: r"Uncorrectable Error.*\s+Pending",
    ROW_REMAP_FAILURE: "Remapping Failure Occurred",
}
REASONS = {
    "Idle": 0x01,
    "SW Power Cap": 0x04,
    "HW Slowdown": 0x08,
    "SW Thermal Slowdown": 0x20,
    "HW Thermal Slowdown": 0x40,
    "HW Power Brake Slowdown": 0x80,
}


def as_page(smi):
    """Return the page that an exporter would serve for this output of `nvidia-smi -q`."""
    rows = []
    for index, text in enumerate(re.split(r"\nGPU (?=0000)", smi)[1:]):

        def told(key, pattern=r".*", text=text):
            return found[1] if (found := re.search(rf"{key} +: ({pattern})", text)) else None

        values = {field: told(key, r"[\d.]+") for field, key in NUMBERS.items()}
        values |= {field: {"Yes": 1, "No": 0}.get(told(key)) for field, key in FLAGS.items()}
        values[s.CLOCK_EVENTS] = sum(bit for key, bit in REASONS.items() if told(key) == "Active")
        values[s.FABRIC_STATUS] = 3 if told(r"Fabric\s+State") == "Completed" else 0
        labels = f'gpu="{index}",UUID="{told("GPU UUID")}",modelName="{told("Product Name")}"'
        rows += (f"{field}{{{labels}}} {it}\n" for field, it in values.items() if it is not None)
    return "".join(rows).encode()


def found(node):
    return [it["check"] for it in node["checks"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("4090-idle-gen1", []),
        ("4090-unknown-error", []),
        ("a10-remap-pending", ["reset-pending"]),
        ("h100-power-brake", ["power-brake"] * 8),
        # The GPU with the flags is at 39 °C and at its highest clock, so nothing holds it down.
        ("h100-sw-thermal", []),
    ],
)
def test_nvidia_smi(samples, name, expected):
    page = as_page((samples / f"hardware/nvidia-smi-q-{name}.txt").read_text())
    (node,) = audit("-", stdin=page).nodes.values()
    assert (node["state"], found(node)) == ("ok", expected)
    assert not {"pcie-width", "thermal-slowdown", "power-brake"} & set(node["checks_skipped"])


def test_real_pages_and_field_cases_are_quiet_but_for_the_storm(samples, cases):
    pages = [*samples.glob("metrics/*.prom"), *cases.glob("field/*.prom")]
    nodes = {Path(name).stem: it for name, it in audit(*pages).nodes.items()}
    assert {name: found(it) for name, it in nodes.items() if it["checks"]} == {
        "i-sbe-storm": ["ecc-storm"]
    }
    assert nodes["i-sbe-storm"]["checks"][0]["gpu"].startswith("GPU-d0a86037")
    assert audit(cases / "field/i-sbe-storm.prom").code == 0


def evidence(checked, *states):
    return [it.described for it in checked.run(*states).found]


def with_ports(ports):
    return State(sample={"ports": tuple(ports)})


def test_sysfs_of_an_h100_node(samples, tmp_path):
    for line in (samples / "hardware/sysfs-infiniband-h100.tsv").read_text().splitlines():
        name, _, value = line.partition("\t")
        (file := tmp_path / "sys/class/infiniband" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{value}\n")
    ports, checked = read_ports(tmp_path), Checked()
    assert sorted(it.values[s.PORT_RATE] for it in ports) == [200] + [400] * 8
    assert evidence(checked, with_ports(ports)) == []
    assert not {"nic-down", "nic-errors"} & set(checked.checks.judgement.skipped)
    (tmp_path / "sys/class/infiniband/mlx5_4/ports/1/state").write_text("1: DOWN\n")
    (tmp_path / "sys/class/infiniband/mlx5_4/ports/1/phys_state").write_text("2: Polling\n")
    assert evidence(checked, with_ports(read_ports(tmp_path))) == [
        "mlx5_4 port 1: it is down; it was up at 400 Gb/s"
    ]


def ibstat(samples, name):
    text = (samples / f"hardware/ibstat-{name}.txt").read_text()
    ports = re.findall(r"CA '(\w+)'\s+CA type: (\w+).*?State: (\w+).*?Rate: (\d+)", text, re.DOTALL)
    return [
        Part(nic, nic, nic, model, {s.PORT_RATE: int(rate) * (state == "Active")})
        for nic, model, state, rate in ports
    ]


def test_ibstat(samples):
    for name in ("a100-active", "a100-device-missing", "h100-ports-down"):
        assert evidence(Checked(), with_ports(ibstat(samples, name))) == [], (
            "alone, nothing shows a loss"
        )
    ports = ibstat(samples, "h100-ports-down")
    down = [it for it in ports if not it.values[s.PORT_RATE]]
    cabled = [
        Part(it.key, it.label, it.slot, it.model, {s.PORT_RATE: 400}) if it in down else it
        for it in ports
    ]
    said = evidence(Checked().beside([with_ports(cabled)] * 2), with_ports(ports))
    assert [it.partition(":")[0] for it in said] == [it.label for it in down] != []

    left = ibstat(samples, "a100-device-missing")
    ninth = Part("mlx5_8", "mlx5_8", "mlx5_8", left[0].model, left[0].values)
    (said,) = evidence(Checked(), with_ports([*left, ninth]), with_ports(left))
    assert said.startswith("mlx5_8: it is gone")


def test_nvlink_status(samples):
    healthy = (samples / "hardware/nvidia-smi-nvlink-a100.txt").read_text().split("GPU ")[1]
    inactive = (samples / "hardware/nvidia-smi-nvlink-inactive.txt").read_text()
    model, numbers = (
        re.search(r": (.*) \(", inactive)[1],
        [*map(int, re.findall(r"Link (\d+): 25", healthy))],
    )
    up, down = (s.link_masks(dict.fromkeys(numbers, state)) for state in (1, 0))
    assert evidence(Checked(), State(each=up, model=model)) == []
    (said,) = evidence(Checked(), State(down, up, model=model))
    assert said.endswith("its 3 siblings have 12 up")


def test_the_checks_cover_the_kinds_of_link_failure_in_the_trace(samples):
    statistics = json.loads((samples / "hardware/infinitehbd-fault-statistics.json").read_text())
    hardware = statistics["Hardware Failure"]
    before_and_after = {
        ("GPU", "GPU PCI link width low"): State({s.PCIE_WIDTH: 8}),
        ("NIC", "NIC PCI link Width low"): State(port={s.PCIE_WIDTH: 8}),
        ("Parameter Plane Cable", "Link Down"): State(port={s.PORT_RATE: 0, s.PORT_UP: 0}),
        ("NIC", "NIC Link Speed low"): State(port={s.PORT_RATE: 100}),
        ("NIC", "NIC Lost"): State(port=None),
    }
    seen = (
        kind for kind, state in before_and_after.items() if Checked().run(State(), state).degraded
    )
    assert sum(hardware[group][kind] for group, kind in seen) == 84
