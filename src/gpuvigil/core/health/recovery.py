"""Decides whether a GPU has recovered from a fault. The agent and the watch share these rules."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from gpuvigil.core.model.agent_report import Fault, GpuStatus
from gpuvigil.core.model.findings import Code

OFF_THE_BUS, RECOVERY_CHANGED = 79, 154
REBOOTED = "the node has rebooted"


def _nothing_passes(_: Fault, __: str) -> bool:
    return False


class HardwareState(Struct, frozen=True):
    """A node's GPUs, boot ID and driver load ID now. An empty string means unknown."""

    gpus: Sequence[GpuStatus]
    boot: str = ""
    load: str = ""
    check_passes: Callable[[Fault, str], bool] = _nothing_passes
    """Whether a fault's check passes now, for the GPU with this UUID."""


def priority(fault: Fault) -> int:
    if fault.code is Code.XID:
        # XID 154, or no XID, only says that some other error happened.
        return {OFF_THE_BUS: 5, RECOVERY_CHANGED: 1, None: 1}.get(fault.xid, 2)
    return {Code.GPU_LOST: 4, Code.MEMORY_FAILED: 3, Code.CHECK_FAILED: -1}.get(fault.code, 0)


def recovery_evidence_for(fault: Fault, hardware: HardwareState) -> str:
    """Return evidence that the fault is fixed, or "".

    A GPU that answers again is not enough, because NVML does not report resets.
    """
    if fault.check:
        # A reboot is no evidence: a broken link is still broken after it.
        return f"the check {fault.check} passes" if is_healthy(fault, hardware) else ""
    gpu = _subject(fault, hardware)
    if gpu and fault.gpu and gpu.uuid not in ("", fault.gpu):
        return "the GPU was replaced"
    # A reboot also reloads the driver, so test for it first.
    if fault.boot and hardware.boot not in ("", fault.boot):
        return REBOOTED
    if fault.recovery_evidence:
        return fault.recovery_evidence
    if fault.load and hardware.load not in ("", fault.load):
        return "the driver was reloaded"
    if fault.reset_asked and gpu and gpu.recovery == 0:
        return "the driver no longer asks for a recovery"
    if fault.code is Code.DRIVER_HUNG and is_healthy(fault, hardware):
        return "the driver answers again"
    return ""


def is_healthy(fault: Fault, hardware: HardwareState) -> bool:
    """Return whether the fault's GPU, or every GPU for a node fault, is healthy now."""
    if not fault.device_key:
        passes = not fault.check or hardware.check_passes(fault, "")
        return passes and bool(hardware.gpus) and all(gpu.is_healthy for gpu in hardware.gpus)
    gpu = _subject(fault, hardware)
    if (
        not gpu
        or not gpu.is_healthy
        or (fault.check and not hardware.check_passes(fault, gpu.uuid))
    ):
        return False
    # In MIG mode NVML does not report row remapping, and missing data never clears a fault.
    unanswered = gpu.uuid == fault.gpu and gpu.memory_failed is None
    return not (fault.code is Code.MEMORY_FAILED and unanswered)


def _subject(fault: Fault, hardware: HardwareState) -> GpuStatus | None:
    """Find the fault's GPU by UUID, or else the GPU that is now at its PCI address."""
    itself = (gpu for gpu in hardware.gpus if fault.gpu and gpu.uuid == fault.gpu)
    in_its_place = (gpu for gpu in hardware.gpus if fault.pci and gpu.pci == fault.pci)
    return next(itself, None) or next(in_its_place, None)
