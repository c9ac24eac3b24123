"""Reads the InfiniBand and RoCE ports. A read asks the NIC's firmware, so it can block."""

import math
from collections.abc import Iterator
from pathlib import Path

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.sample import Part
from gpuvigil.core.text import clipped
from gpuvigil.node.sysfs import pcie
from gpuvigil.node.sysfs.files import children, known, number_in, text_of

_ACTIVE, _LINK_UP = 4, 5
_LINK_LAYERS = ("InfiniBand", "Ethernet", "")
_NETWORK_CLASS = "0x02"
_MOST_PORTS = 128


def read_ports(root: Path) -> tuple[Part, ...] | None:
    """Return the ports, or None if they cannot be listed."""
    try:
        devices = sorted((root / "sys/class/infiniband").iterdir())
    except FileNotFoundError:
        return () if (root / "sys/class").is_dir() else None
    except OSError:
        return None
    # Virtual functions come and go with pods.
    physical = (it for it in devices if not (it / "device/physfn").is_symlink())
    return tuple(port for device in physical for port in _ports_of(device))[:_MOST_PORTS]


def hidden_nics(root: Path) -> frozenset[str]:
    """Return the addresses of NICs that a virtual machine has, or that a pod may have."""
    # In the exclusive mode, only the network namespace that has an RDMA device sees it.
    is_exclusive = text_of(root / "sys/module/ib_core/parameters/netns_mode") in ("N", "0")
    hidden = []
    for device in children(root / "sys/bus/pci/devices"):
        if text_of(device / "class").startswith(_NETWORK_CLASS):
            driver = (device / "driver").resolve().name
            is_in_a_pod = (device / "infiniband").is_dir() and not children(device / "infiniband")
            if ("vfio" in driver or (is_exclusive and is_in_a_pod)) and not (
                device / "physfn"
            ).is_symlink():
                hidden.append(device.name)
    return frozenset(hidden)


def _ports_of(device: Path) -> Iterator[Part]:
    card = device / "device"
    # A NIC's name can change when another NIC is lost. Its PCI address does not.
    address = card.resolve().name if card.is_symlink() else device.name
    model = clipped(
        " ".join(filter(None, (text_of(device / it) for it in ("hca_type", "board_id"))))
    )
    of_card = pcie.read_link(card) | pcie.read_errors(card)
    for port in children(device / "ports"):
        if text_of(port / "link_layer") in _LINK_LAYERS:
            slot, label = (
                clipped(f"{address}/{port.name}"),
                clipped(f"{device.name} port {port.name}"),
            )
            yield Part(slot, label, slot, model, _values_of(port, card) | of_card)
            of_card = {}


def _values_of(port: Path, card: Path) -> dict[str, float]:
    state, physical, rate = (
        number_in(text_of(port / it)) for it in ("state", "phys_state", "rate")
    )
    # A port that is down still shows a rate.
    rate = rate and math.ceil(rate) if state == _ACTIVE else None if state is None else 0
    values = {it: number_in(text_of(port / "counters" / it)) for it in signals.PORT_COUNTERS}
    values |= {signals.PORT_RATE: rate, signals.PORT_UP: physical and float(physical == _LINK_UP)}
    if text_of(port / "link_layer") == "Ethernet":
        interfaces = children(card / "net")
        changes = interfaces[0] / "carrier_changes" if len(interfaces) == 1 else None
        values[signals.CARRIER_CHANGES] = number_in(text_of(changes)) if changes else None
    return known(values)
