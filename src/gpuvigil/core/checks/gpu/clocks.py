"""Reads why a GPU's clocks are down, and whether it is busy. Several checks share it."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import Part
from gpuvigil.core.model.scrape import ENGINE_ACTIVE, GPU_UTIL
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP

# The bits of NVML's clock event reasons.
SET_BY_USER, POWER_CAP, HW_SLOWDOWN = 0x02, 0x04, 0x08
SW_THERMAL, HW_THERMAL, POWER_BRAKE = 0x20, 0x40, 0x80

_HOT = 80
_NANOSECONDS = 1e9


def reasons(gpu: Part) -> int:
    """Return the reasons that hold the clock down. A GPU at its highest clock has none."""
    values = gpu.values
    if values.get(signals.SM_CLOCK, 0) >= (values.get(signals.MAX_SM_CLOCK) or float("inf")):
        return 0
    mask = int(values.get(signals.CLOCK_EVENTS, 0))
    # Old drivers do not say which of the two causes a hardware slowdown has.
    if mask & HW_SLOWDOWN and not mask & (HW_THERMAL | POWER_BRAKE):
        mask |= HW_THERMAL if values.get(GPU_TEMP, 0) >= _HOT else POWER_BRAKE
    return mask


def share_of_time(gpu: Part, past: Past, signal: str) -> float | None:
    """Return the share of the time since the last sample that this counter has counted."""
    rate = past.rate(gpu, signal)
    return None if rate is None else min(1, rate / _NANOSECONDS)


def load(gpu: Part) -> float | None:
    """Return how busy the GPU is, in percent."""
    values = gpu.values
    if GPU_UTIL in values:
        return values[GPU_UTIL]
    return 100 * values[ENGINE_ACTIVE] if ENGINE_ACTIVE in values else None


def told(gpu: Part) -> str:
    """Return words such as " to 705 MHz", if the clock is known."""
    clock = gpu.values.get(signals.SM_CLOCK)
    return "" if clock is None else f" to {clock:.0f} MHz"
