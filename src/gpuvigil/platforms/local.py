"""This host as an inventory of one node."""

from pathlib import Path

from msgspec.structs import replace

from gpuvigil.core.findings import Code, Finding
from gpuvigil.core.inventory import Absence, Inventory, KnownGpu, Node, State
from gpuvigil.core.words import counted
from gpuvigil.node.host import read_host

_SOURCE = "PCI and /proc/driver/nvidia"
_NO_DRIVER = Finding(
    Code.DRIVER_NOT_READY,
    "the host has NVIDIA GPUs, but the driver is not loaded",
    "No restart helps until it is. See why it did not load: `sudo dmesg | grep -i nvrm`.",
)


def local_inventory(node: Node, host_root: Path) -> Inventory:
    """Add what the host knows to the node that names its exporter. A given count stands."""
    host = read_host(host_root)
    nodes = [node]
    if node.expected is None and host.addresses:
        nodes = [
            replace(
                node,
                expected=len(host.addresses),
                expected_from=_SOURCE,
                known_gpus=tuple(KnownGpu(pci=address) for address in host.addresses),
                suspects=() if host.driver_loaded else (_NO_DRIVER,),
            )
        ]
    elif node.expected is None and host.passed_through:
        reason = f"{counted(host.passed_through, 'GPU')} bound to vfio, which the host cannot see"
        nodes = [Node(node.name, absence=Absence(State.EXCLUDED, reason))]
    elif node.expected is None and host.countable:
        nodes = []
    return Inventory("local", f"this host's {_SOURCE}", tuple(nodes))
