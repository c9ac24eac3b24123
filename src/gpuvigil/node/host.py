"""Lists this host's GPUs from sysfs and procfs. It avoids NVML, which could load the driver."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuvigil.node.sysfs.files import children

_NVIDIA = "0x10de"
# VGA and 3D controllers. An NVSwitch is a bridge, 0x0680.
_GPU_CLASSES = ("0x0300", "0x0302")


@dataclass(frozen=True)
class HostGpus:
    addresses: tuple[str, ...]
    """The PCI addresses of the physical GPUs that the host's driver should see."""
    passed_through: int
    driver_loaded: bool
    countable: bool
    """False where the bus is hidden, as in a sandbox or under WSL2."""


def read_host(root: Path) -> HostGpus:
    bus = root / "sys/bus/pci/devices"
    driver = root / "proc/driver/nvidia"
    on_bus = [device for device in children(bus) if _is_gpu(device)]
    virtual = {device.name for device in on_bus if (device / "physfn").is_symlink()}
    passed_through = {device.name for device in on_bus if _is_passed_through(device)} - virtual
    # The driver still lists a GPU that has left the bus. Reading its files would log an error.
    known = {device.name for device in (*on_bus, *children(driver / "gpus"))}
    wsl = (root / "dev/dxg").exists()
    return HostGpus(
        addresses=tuple(sorted(known - virtual - passed_through)),
        passed_through=len(passed_through),
        driver_loaded=wsl or driver.is_dir() or (root / "sys/module/nvidia").is_dir(),
        countable=bool(known) or (bus.is_dir() and not wsl),
    )


def has_mig_instances(root: Path) -> bool:
    return any((root / "proc/driver/nvidia/capabilities").glob("gpu*/mig/gi*"))


def is_silent(root: Path, address: str) -> bool:
    """Return whether the device has stopped answering on the bus. Suspended devices are skipped."""
    device = root / "sys/bus/pci/devices" / address
    with suppress(OSError):
        if (device / "power/runtime_status").read_text().strip() in ("active", "unsupported"):
            with (device / "config").open("rb", buffering=0) as config:
                return config.read(4) == b"\xff" * 4
    return False


def _is_gpu(device: Path) -> bool:
    with suppress(OSError):
        vendor, pci_class = ((device / name).read_text().strip() for name in ("vendor", "class"))
        return vendor == _NVIDIA and pci_class.startswith(_GPU_CLASSES)
    return False


def _is_passed_through(device: Path) -> bool:
    with suppress(OSError):
        owner = (device / "driver").readlink().name
        return "vfio" in owner or owner == "pci-stub"
    return False
