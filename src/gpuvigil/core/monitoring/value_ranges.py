"""The range of possible values of each field. The limits are far from any real value."""

from gpuvigil.core.model.scrape import ENGINE_ACTIVE, GPU_UTIL, LAST_XID, POWER, Values

GPU_TEMP = "DCGM_FI_DEV_GPU_TEMP"
FB_FREE, FB_USED = "DCGM_FI_DEV_FB_FREE", "DCGM_FI_DEV_FB_USED"
_CLOCKS = ("DCGM_FI_DEV_SM_CLOCK", "DCGM_FI_DEV_MEM_CLOCK")
_LIMITS = ("SLOWDOWN", "SHUTDOWN", "GPU_MAX_OP", "MEM_MAX_OP")
_RATIOS = ("SM_ACTIVE", "SM_OCCUPANCY", "PIPE_TENSOR_ACTIVE", "DRAM_ACTIVE")

_RANGES: dict[str, tuple[float, float]] = {
    field: limits
    for fields, limits in (
        ([GPU_TEMP, *(f"DCGM_FI_DEV_{it}_TEMP" for it in ("MEMORY", *_LIMITS))], (-100, 200)),
        ([GPU_UTIL, *(f"DCGM_FI_DEV_{it}_UTIL" for it in ("MEM_COPY", "ENC", "DEC"))], (0, 100)),
        ([POWER, f"{POWER}_INSTANT"], (0, 10_000)),
        (_CLOCKS, (0, 50_000)),
        ([FB_FREE, FB_USED], (0, 1 << 24)),
        # These are ratios up to 1, but DCGM computes them from two samples, so they can exceed 1.
        ([ENGINE_ACTIVE, *(f"DCGM_FI_PROF_{it}" for it in _RATIOS)], (0, 2)),
    )
    for field in fields
}
_FLAT_RANGES = [(field, float(low), float(high)) for field, (low, high) in _RANGES.items()]
_NEVER_ALL_ZERO = frozenset({GPU_TEMP, POWER, *_CLOCKS})


def is_possible(field: str, value: float) -> bool:
    lowest, highest = _RANGES.get(field, (value, value))
    return lowest <= value <= highest


def impossible_fields(values: Values) -> list[str]:
    # This runs for each GPU of each sweep, so it skips the fields that a page lacks.
    return [it for it, low, high in _FLAT_RANGES if it in values and not low <= values[it] <= high]


def has_only_zeros(values: Values) -> bool:
    """Return whether all values are 0. Even an idle GPU has a clock, a temperature or memory."""
    if values.get(GPU_TEMP) or any(map(values.get, (*_NEVER_ALL_ZERO, FB_FREE, FB_USED))):
        return False
    has_sensors = not _NEVER_ALL_ZERO.isdisjoint(values)
    has_memory = FB_FREE in values and FB_USED in values
    # If the sensors and the memory are all 0, a total or an old counter does not matter.
    if has_sensors and has_memory:
        return True
    others = (value for field, value in values.items() if field != LAST_XID)
    return (has_sensors or has_memory) and not any(others)
