"""The checks in the real agent and health check, on the fake NVML and a sysfs in a folder."""

import os
import shutil

import pytest

from gpuvigil.core.checks import signals as s
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.node.sysfs.ports import hidden_nics, read_ports
from tests.support.command import audit, gpuvigil
from tests.support.healthcheck import Node
from tests.support.nvml.machine import NO_PERMISSION, NOT_SUPPORTED, UNKNOWN, Machine
from tests.support.waiting import eventually

NEW_CALLS = (
    "nvmlDeviceGetSramEccErrorStatus",
    "nvmlDeviceGetUnrepairableMemoryFlag_v1",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetGpuFabricInfo",
    "nvmlDeviceGetNvLinkState",
    "nvmlDeviceGetRowRemapperHistogram",
    "nvmlDeviceGetCurrPcieLinkWidth",
    "nvmlDeviceGetCurrPcieLinkGeneration",
    "nvmlDeviceGetMaxPcieLinkWidth",
    "nvmlDeviceGetMaxPcieLinkGeneration",
    "nvmlDeviceGetCurrentClocksEventReasons",
    "nvmlDeviceGetCurrentClocksThrottleReasons",
    "nvmlDeviceGetMaxClockInfo",
    "nvmlDeviceGetTemperatureThreshold",
    "nvmlDeviceGetEnforcedPowerLimit",
    "nvmlDeviceGetVbiosVersion",
)
NVLINK_STATE, REMAP_PENDING = 165, 144


def with_ports(machine):
    machine.set_uptime(86_400)
    for nic in range(3):
        machine.set_port(nic)
    return machine


@pytest.fixture
def machine(tmp_path):
    return with_ports(Machine(tmp_path / "node-a", gpus=4))


def results(running):
    return {(it["check"], it["part"].get("label")) for it in running.report()["checks"]["results"]}


def judged(running):
    return set(running.report()["checks"]["judged"])


def test_each_signal_reaches_its_check(machine, agent, tmp_path):
    machine.set_aer(0)
    machine.set(3, links_asleep=0xFF)
    running = agent(machine).ready()
    eventually(lambda: judged(running) == CHECKS.keys() - {"version-skew"})
    assert results(running) == set()
    assert running.gpus()[0].values[s.PCIE_WIDTH] == 16

    machine.set_aer(0, fatal=1)
    machine.set(0, width=8, sram_exceeded=1, field3=5000, field4=2, field144=1)
    machine.set(1, links_down=0x10, clock_events=0x88, field38=9000)
    machine.set(2, clock_events=0x48, temperature=85, unrepairable=1)
    machine.set(fabric_status=UNKNOWN)
    machine.unplug_port(1)
    machine.set_port(2, link_downed=4)
    expected = {
        *(
            (it, "0")
            for it in (
                "pcie-errors",
                "pcie-width",
                "memory-worn",
                "ecc-storm",
                "ecc-uncorrectable",
                "reset-pending",
            )
        ),
        *((it, "1") for it in ("nvlink-down", "power-brake", "nvlink-errors")),
        *((it, "2") for it in ("thermal-slowdown", "slow-gpu", "memory-worn")),
        *(("fabric", it) for it in "0123"),
        ("nic-down", "mlx5_1 port 1"),
        ("nic-errors", "mlx5_2 port 1"),
    }
    eventually(lambda: results(running) == expected)
    assert running.faults() == [], "an older watch would reject a new code"
    assert "nic-down found on mlx5_1 port 1: it is down" in running.log
    (tmp_path / "saved").write_text(running.text())
    for target in (running.target, tmp_path / "saved"):
        (node,) = audit(target).nodes.values()
        assert {it["check"] for it in node["checks"]} == {check for check, _ in expected}
        assert (node["state"], len(node["checks"])) == ("faulty", len(expected))


def test_it_remembers_links_and_ports_until_a_release(machine, agent):
    running = agent(machine, "--link-grace=1m").ready()
    eventually(lambda: "nic-down" in judged(running))
    running.process.kill()
    running.stop()
    machine.remove_nic("mlx5_0")
    machine.remove_nic("mlx5_2")
    machine.set_port(2, name="mlx5_0")
    for gpu in range(4):
        machine.set(gpu, width=8)
    machine.set_uptime(20)
    running.reboot()
    narrow = {("pcie-width", it) for it in "0123"}
    eventually(lambda: results(running) == narrow)
    machine.set_uptime(70)
    eventually(lambda: results(running) == {("nic-down", "mlx5_0 port 1"), *narrow})
    (gone,) = (it for it in running.report()["checks"]["results"] if it["check"] == "nic-down")
    assert gone["part"]["slot"] == "0000:80:00.0/1"

    released = gpuvigil("release", "node-a", "--platform=local", f"--state-dir={running.state}")
    assert released.code == 0, released.err
    eventually(lambda: not results(running))
    running.reboot()
    running.ready().sample(6)
    assert results(running) == set()


@pytest.mark.parametrize("how", ["missing", NOT_SUPPORTED, NO_PERMISSION, UNKNOWN])
def test_a_new_call_that_does_not_work_is_no_fault(machine, agent, how):
    if how == "missing":
        machine.install(lacking=NEW_CALLS[:6])
    for call in NEW_CALLS[6:] if how == "missing" else NEW_CALLS:
        machine.misbehave(NOT_SUPPORTED if how == "missing" else how, function=call)
    for gpu in range(4):
        machine.set_field(gpu, NVLINK_STATE, -(NOT_SUPPORTED if how == "missing" else how))
    running = agent(machine).ready()
    running.sample(5)
    assert (running.healths(), running.faults(), results(running)) == (["well"] * 4, [], set())
    assert not {"fabric", "nvlink-down", "pcie-width"} & judged(running)
    assert bool(running.rows("gpuvigil_agent_field_failed")) == (how == UNKNOWN)


def test_an_old_driver_gives_links_and_the_fabric_through_older_calls(machine, agent):
    machine.install(lacking=("nvmlDeviceGetGpuFabricInfoV",))
    for gpu in range(4):
        machine.set_field(gpu, NVLINK_STATE, -NOT_SUPPORTED)
    running = agent(machine).ready()
    eventually(lambda: {"fabric", "nvlink-down"} <= judged(running))
    machine.set(2, links_down=1)
    eventually(lambda: results(running) == {("nvlink-down", "2")})


def test_a_fatal_sxid_is_one_finding_and_shows_in_the_fabric_check(machine, agent):
    running = agent(machine).ready()
    machine.log(
        "nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 12020, Fatal, Link 3 egress sequence ID error"
    )
    eventually(running.faults)
    (node,) = audit(running.target).nodes.values()
    assert [it["code"] for it in node["findings"] if it["kind"] == "gpu"] == ["xid"]
    assert [(it["check"], it["severity"], it["gpu"]) for it in node["checks"]] == [
        ("fabric", "failed", None)
    ]


def test_a_nic_that_hangs_stops_no_other_check(machine, agent):
    (state := machine.root / "sys/class/infiniband/mlx5_0/ports/1/state").unlink()
    os.mkfifo(state)
    machine.set_field(1, REMAP_PENDING, 1)
    running = agent(machine, "--deadline=2s").ready()
    eventually(lambda: results(running) == {("reset-pending", "1")})
    assert "nic-down" not in judged(running)
    assert running.stop() == 0


def test_ports_are_checked_without_a_driver_and_a_damaged_memory_is_kept(machine, agent):
    machine.unload_module()
    (machine.root / "state").mkdir()
    (machine.root / "state/checks.json").write_text("{")
    running = agent(machine)
    eventually(lambda: judged(running) == {"nic-down", "nic-errors"})
    assert (machine.root / "state/checks.json.unread").read_text() == "{"


def test_sysfs_as_hosts_have_it(machine):
    card, root = machine.root / machine.nic_device(0), machine.root
    for name, text in {
        "current_link_width": "8",
        "max_link_width": "16",
        "current_link_speed": "16.0 GT/s PCIe",
        "max_link_speed": "32.0 GT/s PCIe",
        "../max_link_width": "8",
        "../max_link_speed": "16.0 GT/s PCIe",
    }.items():
        (card / name).write_text(f"{text}\n")
    (root / machine.nic_device(1) / "physfn").symlink_to(card)
    (root / "sys/class/infiniband/mlx5_2/ports/1/rate").write_text("Invalid argument\n")
    first, unreadable = read_ports(root)
    assert [
        first.values[it] for it in (s.PCIE_WIDTH, s.PCIE_MAX_WIDTH, s.PCIE_GEN, s.PCIE_MAX_GEN)
    ] == [8, 8, 4, 4]
    assert s.PORT_RATE not in unreadable.values

    (card / "infiniband").mkdir()
    assert hidden_nics(root) == set()
    (mode := root / "sys/module/ib_core/parameters/netns_mode").parent.mkdir(parents=True)
    mode.write_text("N\n")
    assert hidden_nics(root) == {card.name}
    shutil.rmtree(root / "sys/class")
    assert read_ports(root) is None


def test_the_health_check_fails_only_for_a_failed_check_until_it_passes_or_is_released(tmp_path):
    node = with_ports(Node(tmp_path / "gpu1"))
    assert node.check() == (0, "ok: 2 GPUs\n")
    node.unplug_port(1)
    node.set(0, links_down=2)
    assert [node.check()[0] for _ in range(2)] == [0, 0]
    code, said = node.check()
    assert (code, "degraded: nic-down: mlx5_1" in said, "faulty: check-failed: GPU 0" in said) == (
        1,
        True,
        True,
    )
    node.reboot()
    node.set_uptime(30)
    assert node.check()[0] == 1, "a reboot is no proof"
    node.set_uptime(900)
    assert gpuvigil("release", "gpu1", "--platform=local", f"--state-dir={node.state}").code == 0
    assert [node.check() for _ in range(4)] == [(0, "ok: 2 GPUs\n")] * 4


def test_a_port_that_cannot_be_read_stops_nothing(tmp_path):
    node = with_ports(Node(tmp_path / "gpu1"))
    (link := node.root / "sys/class/infiniband/mlx5_0/device").unlink()
    link.symlink_to(link)
    assert node.check() == (0, "ok: 2 GPUs\n")
