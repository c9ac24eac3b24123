"""Turns a GPU fault into a finding, with the steps that return the GPU to service."""

import shlex
from collections.abc import Iterable

from msgspec.structs import replace

from gpuvigil.core.health.gpu_count import NO_DRIVER, TOO_FEW
from gpuvigil.core.health.recovery import OFF_THE_BUS, REBOOTED
from gpuvigil.core.model.agent_report import Fault, Unknown
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.inventory import Node, Runbook
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.agent_findings import finding_of_unknown
from gpuvigil.core.monitoring.diagnosis import Diagnosis

_HOW_IT_ENDS = (
    "The quarantine ends by itself when the GPU is healthy after a reboot, a driver reload or "
    "a replacement."
)


def with_faults(diagnosis: Diagnosis, findings: Iterable[Finding]) -> Diagnosis:
    """Add fault findings. They replace findings about the same fault from a page or a taint."""
    added = {(it.code, (it.kind is Kind.GPU and it.gpu) or it.evidence): it for it in findings}
    if not added:
        return diagnosis
    kept = (it for it in diagnosis.findings if (it.code, it.gpu) not in added)
    return replace(diagnosis, findings=(*kept, *added.values()))


def reported(faults: Iterable[Fault], unknowns: Iterable[Unknown], node: Node) -> list[Finding]:
    """Return the findings in an agent's report. An audit has no ledger, so it ignores releases."""
    found = [finding_of(fault, node) for fault in faults if not fault.recovered]
    return found + [finding_of_unknown(unknown, node) for unknown in unknowns]


def finding_of(
    fault: Fault, node: Node, held: bool = False, recovered: bool = False, recurring: bool = False
) -> Finding:
    release = f"`{release_command(node.name, fault if held else None)}`"
    if recurring:
        remedy = (
            "This is the GPU's third fault in a week, so its quarantine does not end by itself. "
            f"Have the GPU checked or replaced. Then run {release}"
        )
    elif recovered:
        remedy = (
            f"Nothing to do: {fault.recovery_evidence}. The GPU returns to service when it has "
            "stayed healthy for the hold time (`--hold`)."
        )
    elif fault.id.startswith((NO_DRIVER, TOO_FEW)):
        remedy = (
            "On the node, compare `nvidia-smi -L` and `lspci -d 10de:` with its Gres. If only "
            "lspci lists all GPUs, load the driver. If lspci lacks one, power cycle the node. If "
            f"the Gres is too high, correct it. To use the node as it is, run {release}"
        )
    else:
        remedy = fix_for(fault, node.runbook)
        if held:
            remedy += (
                f" ({remedies.count_steps(remedy) + 1}) {_HOW_IT_ENDS} If it does not end after "
                f"a reset, or to use the GPU anyway, run {release}"
            )
    return Finding(fault.code, described(fault), remedy, fault.gpu or None)


def fix_for(fault: Fault, runbook: Runbook) -> str:
    """Return the steps that fix the GPU."""
    gpu = fault.gpu or f"{fault.pci}.0"
    if fault.code is Code.MEMORY_FAILED:
        return remedies.replace_gpu(runbook, gpu)
    if fault.after_reboot or fault.recovery_evidence == REBOOTED:
        return remedies.after_failed_reboot(runbook)
    if fault.code is Code.DRIVER_HUNG:
        return remedies.reboot(runbook, "Only a reboot ends a process that is stuck in the driver.")
    if fault.code is Code.GPU_LOST or fault.xid == OFF_THE_BUS:
        lead = "Reboot the node. If the GPU is lost again, have its slot and power cables checked."
        return remedies.reboot(runbook, lead)
    if not fault.device_key or asks_for_reboot(fault.detail):
        return remedies.reboot(runbook, "Reboot the node.")
    return remedies.reset_gpu(runbook, gpu)


def described(fault: Fault) -> str:
    others = ", ".join(str(it.xid) for it in fault.other_xids)
    detail = f"{fault.detail} (also XID {others})" if others else fault.detail
    return f"the GPU at {fault.pci}: {detail}" if fault.pci else detail


def release_command(node: str, fault: Fault | None) -> str:
    """Return the `release` command. It can name a GPU only if the ledger has that fault."""
    gpu = (fault.gpu or fault.pci) if fault else None
    return shlex.join(filter(None, ("gpuvigil", "release", node, gpu)))


def asks_for_reboot(detail: str) -> bool:
    return "asks for a reboot" in detail
