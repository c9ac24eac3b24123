import socket

import pytest

from gpuvigil.sim.gpu import gpus_of
from tests.support.command import audit, problems
from tests.support.servers import closed_port, live


@pytest.fixture
def root(tmp_path):
    (tmp_path / "host/sys/bus/pci/devices").mkdir(parents=True)
    return tmp_path / "host"


def plug(root, bus, pci_class="0x030200", vendor="0x10de", driver="nvidia", virtual=False):
    address = f"0000:{bus:02x}:00.0"
    device = root / "sys/bus/pci/devices" / address
    device.mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{pci_class}\n")
    if driver:
        (device / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
    if virtual:
        (device / "physfn").symlink_to("../0000:18:00.0")
    if driver == "nvidia":
        (root / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)


def audit_host(root, port, *args):
    return audit("--platform", "local", "--host-root", root, "--exporter-port", port, *args)


def test_only_the_hosts_own_gpus_count(root, serve):
    plug(root, 0x18)
    plug(root, 0x19, pci_class="0x030000")
    plug(root, 0x20, driver="vfio-pci")
    plug(root, 0x21, virtual=True)
    plug(root, 0x22, pci_class="0x068000", driver="nvidia-nvswitch")
    plug(root, 0x23, pci_class="0x040300", driver="snd_hda_intel")
    plug(root, 0x24, vendor="0x1a03", driver="ast")
    result = audit_host(root, serve(live(gpus=gpus_of("a", 2))).port)
    assert result.code == 0
    assert result.report["platform"] == "local"
    assert result.nodes[socket.gethostname()]["gpus"]["expected"] == 2


@pytest.mark.parametrize("lost_by", ["the driver", "the bus"])
def test_a_gpu_that_one_source_lost_is_missing(root, serve, lost_by):
    plug(root, 0x18)
    if lost_by == "the driver":
        plug(root, 0x19, driver=None)
    else:
        (root / "proc/driver/nvidia/gpus/0000:19:00.0").mkdir()
    result = audit_host(root, serve(live(gpus=gpus_of("a", 1))).port, "--quick")
    assert "nothing from PCI 0000:19:00.0" in problems(result.report["nodes"][0])["gpu-missing"]


def test_no_driver_is_named_first(root):
    plug(root, 0x18, driver=None)
    node = audit_host(root, closed_port()).report["nodes"][0]
    assert [*problems(node)] == ["driver-not-ready", "exporter-down"]


def test_a_host_without_gpus_is_not_ok(root):
    result = audit_host(root, closed_port())
    assert (result.code, [*problems(result.report)]) == (3, ["no-gpus-found"])


def test_a_passthrough_host_is_excluded(root):
    plug(root, 0x18, driver="vfio-pci")
    result = audit_host(root, closed_port())
    assert (result.code, result.report["nodes"][0]["state"]) == (3, "excluded")


def test_a_hidden_bus_leaves_the_count_unknown(tmp_path, serve):
    result = audit_host(tmp_path, serve(live()).port)
    assert (result.code, result.report["not_checked"]) == (0, ["counted", "scraped"])
