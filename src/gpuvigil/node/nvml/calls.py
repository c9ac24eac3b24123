"""The reads that need more than one plain NVML call. They raise NVMLError."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pynvml

from gpuvigil.core.checks.signals import NVLINKS_DOWN, NVLINKS_UP, link_masks
from gpuvigil.node.nvml.session import UNSUPPORTED

_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_FABRIC_FAILED, _FABRIC_UNRECOGNISED = 4, 5


class _LinkStates(NamedTuple):
    first: float | None
    """The state of link 0, which DCGM gives as the GPU's."""
    up: float
    down: float


def if_supported(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in UNSUPPORTED:
            raise
        return None


def field_values(handle: Any, fields: Sequence[tuple[int, int]]) -> list[Any]:
    """Read field values. Each has its own return code, which pynvml does not check."""
    return [*map(_field_value, pynvml.nvmlDeviceGetFieldValues(handle, fields))]


def _field_value(field: Any) -> Any:
    if field.nvmlReturn:
        return pynvml.NVMLError(field.nvmlReturn)
    # Driver 545 reports this field as a double, but it is an integer.
    if field.fieldId == pynvml.NVML_FI_DEV_MEMORY_TEMP:
        return field.value.uiVal
    known = field.valueType < len(_VALUE_MEMBERS)
    return getattr(field.value, _VALUE_MEMBERS[field.valueType]) if known else None


def sums_of_links(handle: Any, fields: Sequence[int]) -> list[Any]:
    """Add up fields that NVML gives only for one link at a time. DCGM reads only link 0."""
    (links,) = field_values(handle, [(pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT, 0)])
    if isinstance(links, pynvml.NVMLError):
        return [links] * len(fields)
    if not links:
        return [None] * len(fields)
    scopes = range(min(int(links), pynvml.NVML_NVLINK_MAX_LINKS))
    return [_sum(field_values(handle, [(field, link) for link in scopes])) for field in fields]


def _sum(answers: Sequence[Any]) -> Any:
    """Add up the links that have the counter. Return None if no link has it."""
    for answer in answers:
        # Without this link the sum would fall, and Prometheus would see a counter reset.
        if isinstance(answer, pynvml.NVMLError) and answer.value not in UNSUPPORTED:
            return answer
    counts = [answer for answer in answers if isinstance(answer, int | float)]
    return sum(counts) if counts else None


def _memory(handle: Any) -> Any:
    """Read memory use. Drivers before 510 have only version 1, which counts reserved as used."""
    newer = if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return newer or pynvml.nvmlDeviceGetMemoryInfo(handle)


def _clock_events(handle: Any) -> Any:
    reasons = if_supported(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    return pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) if reasons is None else reasons


def _fabric(handle: Any) -> tuple[int, int | None]:
    """Return DCGM's fabric status, and the health mask. Drivers before 550 have no mask."""
    fabric = pynvml.c_nvmlGpuFabricInfo_v2_t()
    if if_supported(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(fabric)) is None:
        fabric = pynvml.c_nvmlGpuFabricInfo_t()
        pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(fabric))
    mask = getattr(fabric, "healthMask", None)
    if fabric.state > pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return _FABRIC_UNRECOGNISED, mask
    failed = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status
    return _FABRIC_FAILED if failed else int(fabric.state), mask


def _sram(handle: Any) -> Any:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return status


def _unrepairable(handle: Any) -> int:
    """nvml.h has the flag as the struct's only member, but pynvml puts a version before it."""
    version = 0x1000008
    status = (ctypes.c_uint * 2)(version, 0)
    function = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetUnrepairableMemoryFlag_v1")
    if code := function(handle, status):
        raise pynvml.NVMLError(code)
    return int(status[1] if status[0] == version else status[0])


def _link_states(handle: Any) -> _LinkStates | None:
    """Read each NVLink's state. Only the field tells a link that sleeps from one that is down."""
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    answers = field_values(handle, [(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, it) for it in links])
    errors = [it for it in answers if isinstance(it, pynvml.NVMLError)]
    # A driver without that field is also too old to let a link sleep.
    if len(errors) == len(answers) and all(it.value in UNSUPPORTED for it in errors):
        answers = [if_supported(pynvml.nvmlDeviceGetNvLinkState, handle, it) for it in links]
    for error in errors:
        if error.value not in UNSUPPORTED:
            raise error
    states = {link: it for link, it in enumerate(answers) if isinstance(it, int | float)}
    masks = link_masks(states)
    return _LinkStates(states.get(0), masks[NVLINKS_UP], masks[NVLINKS_DOWN]) if masks else None


COMPOSED = {
    "memory": _memory,
    "clock-events": _clock_events,
    "fabric": _fabric,
    "sram": _sram,
    "unrepairable": _unrepairable,
    "link-states": _link_states,
}
