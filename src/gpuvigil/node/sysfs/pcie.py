"""Reads a PCI device's link and its AER error counters."""

from pathlib import Path

from gpuvigil.core.checks import signals
from gpuvigil.node.sysfs.files import known, number_in, text_of

_AER_FILES = (signals.AER_CORRECTED, signals.AER_NONFATAL, signals.AER_FATAL)
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}
_MOST_LANES = 32


def read_errors(device: Path) -> dict[str, float]:
    """Each file ends with a line such as "TOTAL_ERR_COR 3". Reading it does not wake the device."""
    totals = {name: text_of(device / name).partition("TOTAL_ERR_")[2] for name in _AER_FILES}
    return known({name: number_in(it.partition(" ")[2]) for name, it in totals.items()})


def read_link(device: Path) -> dict[str, float]:
    """Read the link. Its maximum is the lower of the card's and the slot's, as NVML's is."""
    slot = device.resolve().parent
    widths = [_width(it / "max_link_width") for it in (device, slot)]
    generations = [_generation(it / "max_link_speed") for it in (device, slot)]
    return known(
        {
            signals.PCIE_WIDTH: _width(device / "current_link_width"),
            signals.PCIE_MAX_WIDTH: min(filter(None, widths), default=None),
            signals.PCIE_GEN: _generation(device / "current_link_speed"),
            # A card's own maximum says nothing about the host, which may be older.
            signals.PCIE_MAX_GEN: min(filter(None, generations)) if all(generations) else None,
        }
    )


def _width(file: Path) -> float | None:
    """A device that does not answer reads as 0, 63 or 255."""
    width = number_in(text_of(file))
    return width if width and width <= _MOST_LANES else None


def _generation(file: Path) -> int | None:
    return _GENERATIONS.get(number_in(text_of(file)) or 0)
