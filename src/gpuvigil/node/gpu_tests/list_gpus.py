"""Lists the GPUs, and says which have work. Run as a process: list_gpus SECONDS LIBRARY..."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pynvml
from msgspec.structs import replace

from gpuvigil.core.gpu_tests.choice import Gpu
from gpuvigil.core.gpu_tests.result import Outcome
from gpuvigil.core.model.gpu_name import GpuName
from gpuvigil.core.text import listed, slot_of
from gpuvigil.node.gpu_tests.messages import Done, Library, Listed, Step, end_after, send
from gpuvigil.node.nvml.session import UNSUPPORTED, SessionError, described, session

TEST = "start"
# A container cannot see the processes of others, but it can see their memory.
_MOST_IDLE_BYTES = 128 << 20
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def main(libraries: Sequence[str]) -> None:
    errors = []
    for library in libraries:
        send(Step(TEST, None, "opening NVML"))
        try:
            with session(library):
                for index in range(pynvml.nvmlDeviceGetCount()):
                    _list(index)
                send(Library(library))
                return
        except SessionError as error:
            errors.append(str(error))
    send(Done(Outcome.SKIPPED, errors[0]))


def _list(index: int) -> None:
    send(Step(TEST, str(index), "asking NVML about it"))
    gpu = Gpu(GpuName(str(index)), "")
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, pci = pynvml.nvmlDeviceGetUUID(handle), ""
        with suppress(pynvml.NVMLError):
            pci = slot_of(pynvml.nvmlDeviceGetPciInfo(handle).busId)
        gpu = Gpu(GpuName(str(index), uuid, pci), uuid, pynvml.nvmlDeviceGetName(handle))
        with suppress(pynvml.NVMLError):
            gpu = replace(gpu, minor=pynvml.nvmlDeviceGetMinorNumber(handle))
        if _is_prohibited(handle):
            found = [replace(gpu, why_not="its compute mode is Prohibited")]
        elif not _has_mig(handle):
            found = [replace(gpu, why_not=_work_on(handle))]
        else:
            found = [*_instances(handle, gpu)]
    except pynvml.NVMLError as error:
        why = f"NVML says {described(error.value)}"
        # For a GPU that has left the bus, NVML often gives no handle and no reason.
        is_lost = error.value in _LOST or (
            error.value == pynvml.NVML_ERROR_UNKNOWN and not gpu.uuid
        )
        is_unreadable = error.value != pynvml.NVML_ERROR_NO_PERMISSION
        send(Listed(replace(gpu, why_not=why, is_lost=is_lost, is_unreadable=is_unreadable)))
        return
    for it in found or [replace(gpu, why_not="MIG is on, and it has no instance")]:
        send(Listed(it))


def _is_prohibited(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED)
    return False


def _has_mig(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    except pynvml.NVMLError as error:
        if error.value in UNSUPPORTED:
            return False
        raise


def _instances(handle: Any, gpu: Gpu) -> Iterator[Gpu]:
    for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError_NotFound):
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number)
            yield replace(gpu, uuid=pynvml.nvmlDeviceGetUUID(part), why_not=_work_on(part))


def _work_on(handle: Any) -> str:
    if processes := pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
        return f"it has work: process {listed([str(it.pid) for it in processes])}"
    try:
        # The first version counts the driver's own memory as used.
        used = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
    except pynvml.NVMLError as error:
        if error.value in UNSUPPORTED:
            return ""
        raise
    return f"it has work: {used >> 20:,} MiB are in use" if used > _MOST_IDLE_BYTES else ""


if __name__ == "__main__":
    end_after(sys.argv[1])
    main(sys.argv[2:])
