"""A GPU's fault as a finding, with the way to get the GPU back."""

import shlex
from collections.abc import Iterable

from msgspec.structs import replace

from gpuvigil.core.health.gpu_count import NO_DRIVER, TOO_FEW
from gpuvigil.core.health.recovery import OFF_THE_BUS
from gpuvigil.core.model.agent_report import Fault, Unknown
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.monitoring.agent_findings import finding_of_unknown
from gpuvigil.core.monitoring.diagnosis import Diagnosis

_REBOOT = "Let the node's jobs end, or drain it, and reboot it."
_RESET = (
    "Let the GPU's jobs end, and reset it with `sudo nvidia-smi --gpu-reset -i {gpu}`, or reboot. "
    "A reset needs everything to let go of the GPU: the agent does between its samples, but "
    "the hostengine, dcgm-exporter, the device plugin or DRA plugin and nvidia-persistenced do not."
)
_CURES = {
    Code.GPU_LOST: f"{_REBOOT} If it is lost again, have its seating and power checked.",
    Code.MEMORY_FAILED: "No restart helps. Confirm it on the node with "
    "`nvidia-smi -q -d ROW_REMAPPER`, and ask your vendor to replace the GPU.",
    Code.DRIVER_HUNG: f"{_REBOOT} Nothing else ends a process that is stuck in the driver.",
}


def with_faults(diagnosis: Diagnosis, findings: Iterable[Finding]) -> Diagnosis:
    """They take the place of what a page or a taint says of the same."""
    added = {(it.code, (it.kind is Kind.GPU and it.gpu) or it.evidence): it for it in findings}
    if not added:
        return diagnosis
    kept = (it for it in diagnosis.findings if (it.code, it.gpu) not in added)
    return replace(diagnosis, findings=(*kept, *added.values()))


def reported(faults: Iterable[Fault], unknowns: Iterable[Unknown], node: str) -> list[Finding]:
    """What an agent says, with no ledger to say what was released."""
    found = [finding_of(fault, node) for fault in faults if not fault.recovered]
    return found + [finding_of_unknown(unknown, node) for unknown in unknowns]


def finding_of(
    fault: Fault, node: str, held: bool = False, recovered: bool = False, recurring: bool = False
) -> Finding:
    release = f"`{release_command(node, fault if held else None)}`"
    if recurring:
        remedy = (
            "This is its third fault within a week, so no proof gives it back. Have it checked, "
            f"then run {release}"
        )
    elif recovered:
        remedy = (
            f"Nothing: {fault.recovery_evidence}, and it is given back once it has been well for "
            "`--hold`."
        )
    elif fault.id.startswith((NO_DRIVER, TOO_FEW)):
        remedy = (
            "Compare `nvidia-smi -L` and `lspci -d 10de:` with the node's Gres. Load the driver, "
            f"power cycle the node or correct the Gres. To use the node as it is, run {release}"
        )
    else:
        needs_reboot = fault.xid == OFF_THE_BUS or not fault.device_key
        reset = _REBOOT if needs_reboot else _RESET.format(gpu=_argument(fault))
        remedy = (
            f"{_CURES.get(fault.code, reset)} A reboot, a new load of the driver or a new GPU "
            f"is seen by itself. After a reset that is not, or to accept the GPU, run {release}"
        )
    return Finding(fault.code, described(fault), remedy, fault.gpu or None)


def described(fault: Fault) -> str:
    others = ", ".join(str(it.xid) for it in fault.other_xids)
    detail = f"{fault.detail} (also XID {others})" if others else fault.detail
    return f"the GPU at {fault.pci}: {detail}" if fault.pci else detail


def release_command(node: str, fault: Fault | None) -> str:
    """One GPU can be named only for a fault that the ledger holds."""
    gpu = (fault.gpu or fault.pci) if fault else None
    return shlex.join(filter(None, ("gpuvigil", "release", node, gpu)))


def _argument(fault: Fault) -> str:
    return shlex.quote(fault.gpu or f"{fault.pci}.0")
