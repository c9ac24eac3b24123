"""What shows that a fault is over. The agent and the watch judge by the same rules."""

from collections.abc import Sequence

from msgspec import Struct

from gpuvigil.core.model.agent_report import Fault, GpuStatus
from gpuvigil.core.model.findings import Code

OFF_THE_BUS, RECOVERY_CHANGED = 79, 154


class HardwareState(Struct, frozen=True):
    """A node as it is now. An empty text is "not known"."""

    gpus: Sequence[GpuStatus]
    boot: str = ""
    load: str = ""


def priority(fault: Fault) -> int:
    if fault.code is Code.XID:
        # 154, or no code at all, only says that something else has happened.
        return {OFF_THE_BUS: 5, RECOVERY_CHANGED: 1, None: 1}.get(fault.xid, 2)
    return {Code.GPU_LOST: 4, Code.MEMORY_FAILED: 3}.get(fault.code, 0)


def recovery_evidence_for(fault: Fault, hardware: HardwareState) -> str:
    """Empty if there is none. That a GPU answers again is none: NVML does not report a reset."""
    gpu = _subject(fault, hardware)
    if gpu and fault.gpu and gpu.uuid not in ("", fault.gpu):
        return "the GPU was replaced"
    # A reboot also loads the driver anew, and says more.
    if fault.boot and hardware.boot not in ("", fault.boot):
        return "the node has rebooted"
    if fault.recovery_evidence:
        return fault.recovery_evidence
    if fault.load and hardware.load not in ("", fault.load):
        return "the driver was loaded anew"
    if fault.reset_asked and gpu and gpu.recovery == 0:
        return "the driver no longer asks for a recovery"
    if fault.code is Code.DRIVER_HUNG and is_healthy(fault, hardware):
        return "the driver answers again"
    return ""


def is_healthy(fault: Fault, hardware: HardwareState) -> bool:
    """Whether what the fault was about is seen to be well."""
    if not fault.device_key:
        return bool(hardware.gpus) and all(gpu.is_healthy for gpu in hardware.gpus)
    gpu = _subject(fault, hardware)
    if not gpu or not gpu.is_healthy:
        return False
    # In MIG mode NVML does not tell of row remapping, and silence clears nothing.
    unanswered = gpu.uuid == fault.gpu and gpu.memory_failed is None
    return not (fault.code is Code.MEMORY_FAILED and unanswered)


def _subject(fault: Fault, hardware: HardwareState) -> GpuStatus | None:
    """The GPU itself wherever it is now, or else whichever has its place."""
    itself = (gpu for gpu in hardware.gpus if fault.gpu and gpu.uuid == fault.gpu)
    in_its_place = (gpu for gpu in hardware.gpus if fault.pci and gpu.pci == fault.pci)
    return next(itself, None) or next(in_its_place, None)
