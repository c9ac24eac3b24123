"""The list of all checks. Commands, the policy, metrics and the manual are built from it."""

from collections.abc import Mapping

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import Check
from gpuvigil.core.checks.gpu import (
    ecc_storm,
    ecc_uncorrectable,
    memory_failed,
    memory_worn,
    power_brake,
    reset_pending,
    slow_gpu,
    thermal_slowdown,
    version_skew,
)
from gpuvigil.core.checks.links import (
    fabric,
    nic_down,
    nic_errors,
    nvlink_down,
    nvlink_errors,
    pcie_errors,
    pcie_width,
)
from gpuvigil.core.model.scrape import ENERGY, MIG_MODE, POWER, RECOVERY_ACTION
from gpuvigil.core.text import clipped

CHECKS: Mapping[str, Check] = {
    module.CHECK.name: module.CHECK
    for module in (
        memory_failed,
        reset_pending,
        ecc_uncorrectable,
        ecc_storm,
        memory_worn,
        thermal_slowdown,
        power_brake,
        pcie_width,
        pcie_errors,
        nvlink_down,
        nvlink_errors,
        fabric,
        nic_down,
        nic_errors,
        slow_gpu,
        version_skew,
    )
}

SIGNALS = frozenset(
    (
        ENERGY,
        POWER,
        RECOVERY_ACTION,
        MIG_MODE,
        *(s for it in CHECKS.values() for s in (*it.needs, *it.uses)),
    )
)
"""All that the checks read. The first four show a reset, and the driver's age."""


def fields_of(*signal_names: str) -> tuple[str, ...]:
    """Return the DCGM fields that give these signals."""
    return tuple(dict.fromkeys(filter(None, map(signals.field_of, signal_names))))


def unknown_check(name: str) -> str:
    """Return the error for a name that is no check."""
    # An agent never gets here, so it does not pay for this import.
    from difflib import get_close_matches

    nearest = get_close_matches(name.lower(), CHECKS, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`gpuvigil checks` lists them."
    return f"there is no check named {clipped(name, 40)}. {hint}"
