"""The names of the values that checks read: DCGM's where it has one, else our own."""

from collections.abc import Mapping

_DEV = "DCGM_FI_DEV_"

ECC_MODE = _DEV + "ECC_CURRENT"
ECC_CORRECTED = _DEV + "ECC_SBE_VOL_TOTAL"
ECC_UNCORRECTED = _DEV + "ECC_DBE_VOL_TOTAL"
REMAP_PENDING = _DEV + "ROW_REMAP_PENDING"
REMAPPED_ROWS = _DEV + "UNCORRECTABLE_REMAPPED_ROWS"
FULL_BANKS = _DEV + "BANKS_REMAP_ROWS_AVAIL_NONE"
RETIRED_PENDING = _DEV + "RETIRED_PENDING"
RETIRED_PAGES = (_DEV + "RETIRED_SBE", _DEV + "RETIRED_DBE")
SRAM_EXCEEDED = _DEV + "THRESHOLD_SRM"
UNREPAIRABLE = _DEV + "MEMORY_UNREPAIRABLE_FLAG"

CLOCK_EVENTS = _DEV + "CLOCK_THROTTLE_REASONS"
SM_CLOCK = _DEV + "SM_CLOCK"
MAX_SM_CLOCK = _DEV + "MAX_SM_CLOCK"
MEMORY_TEMP = _DEV + "MEMORY_TEMP"
SLOWDOWN_TEMP = _DEV + "SLOWDOWN_TEMP"
POWER_LIMIT = _DEV + "ENFORCED_POWER_LIMIT"
THERMAL_TIMES = (
    _DEV + "CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS",
    _DEV + "CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS",
    _DEV + "THERMAL_VIOLATION",
)
BRAKE_TIME = _DEV + "CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS"

DRIVER_VERSION = "DCGM_FI_DRIVER_VERSION"
VBIOS_VERSION = _DEV + "VBIOS_VERSION"

PCIE_WIDTH, PCIE_MAX_WIDTH = _DEV + "PCIE_LINK_WIDTH", _DEV + "PCIE_MAX_LINK_WIDTH"
PCIE_GEN, PCIE_MAX_GEN = _DEV + "PCIE_LINK_GEN", _DEV + "PCIE_MAX_LINK_GEN"
PCIE_REPLAYS = _DEV + "PCIE_REPLAY_COUNTER"
PCIE_CORRECTED = _DEV + "PCIE_COUNT_CORRECTABLE_ERRORS"
AER_CORRECTED, AER_NONFATAL, AER_FATAL = "aer_dev_correctable", "aer_dev_nonfatal", "aer_dev_fatal"

NVLINK_STATE = _DEV + "NVLINK_GET_STATE"
NVLINKS_UP, NVLINKS_DOWN = "nvlinks_up", "nvlinks_down"
"""Bit masks, made from each link's state. A link that sleeps is up."""
NVLINK_RECOVERIES = (
    _DEV + "NVLINK_RECOVERY_ERROR_COUNT_TOTAL",
    _DEV + "NVLINK_ERROR_DL_RECOVERY",
    _DEV + "NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS",
)
NVLINK_FAILED_RECOVERIES = _DEV + "NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS"
NVLINK_REPLAYS = (_DEV + "NVLINK_REPLAY_ERROR_COUNT_TOTAL", _DEV + "NVLINK_ERROR_DL_REPLAY")
NVLINK_CRC_ERRORS = (
    _DEV + "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL",
    _DEV + "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL",
    _DEV + "NVLINK_ERROR_DL_CRC",
)

FABRIC_STATUS = _DEV + "FABRIC_MANAGER_STATUS"
FABRIC_HEALTH = _DEV + "FABRIC_HEALTH_MASK"
SWITCH_FATAL = _DEV + "NVSWITCH_FATAL_ERRORS"
"""The number of the last fatal SXid."""

PORT_RATE = "port_rate"
"""In Gb/s. It is 0 unless the port is active."""
PORT_UP = "port_up"
"""1 if the physical link is up, even if the port is not active."""
CARRIER_CHANGES = "carrier_changes"
LINK_DOWNED, LINK_RECOVERIES = "link_downed", "link_error_recovery"
SYMBOL_ERRORS, RECEIVE_ERRORS = "symbol_error", "port_rcv_errors"
INTEGRITY_ERRORS, OVERRUNS = "local_link_integrity_errors", "excessive_buffer_overrun_errors"
PORT_COUNTERS = (
    LINK_DOWNED,
    LINK_RECOVERIES,
    SYMBOL_ERRORS,
    RECEIVE_ERRORS,
    INTEGRITY_ERRORS,
    OVERRUNS,
)
"""The names of files in a port's `counters` folder."""


def field_of(signal: str) -> str | None:
    """Return the field that a counters file needs for this signal. None if DCGM has none."""
    if signal in (NVLINKS_UP, NVLINKS_DOWN):
        return NVLINK_STATE
    return signal if signal.startswith("DCGM_") else None


def link_masks(states: Mapping[int, float]) -> dict[str, float]:
    """Return both masks for NVML's link states: 0 inactive, 1 active, 2 asleep, 3 no traffic."""
    up = down = 0
    for link, state in states.items():
        up |= (state in (1, 2, 3)) << link
        down |= (state == 0) << link
    return {NVLINKS_UP: up, NVLINKS_DOWN: down} if up or down else {}
