"""Turns a GPU fault into a finding, with the steps that return the GPU to service."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks.judgement import Judgement
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.health.check_faults import counts_as_fault
from gpuvigil.core.health.fault_names import described, release_command, with_names
from gpuvigil.core.health.fixes import Fix, fix_for_xid, is_harmless_by, needs_reboot
from gpuvigil.core.health.gpu_count import NO_DRIVER, TOO_FEW
from gpuvigil.core.health.recovery import OFF_THE_BUS, REBOOTED
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import AgentReport, Fault
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.inventory import Node, Runbook
from gpuvigil.core.model.scrape import AgentRows
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.agent_findings import finding_of_unknown
from gpuvigil.core.monitoring.diagnosis import Diagnosis


class RemedyContext(Struct, frozen=True):
    """What a fault's remedy depends on, besides the fault and its node."""

    xids: XidPolicy
    flags: tuple[str, ...] = ()
    """The flags that make `gpuvigil release` find the watch's ledger."""


def with_faults(diagnosis: Diagnosis, findings: Iterable[Finding]) -> Diagnosis:
    """Add fault findings. They replace findings about the same fault from a page or a taint."""
    added = {(it.code, (it.kind is Kind.GPU and it.gpu) or it.evidence): it for it in findings}
    if not added:
        return diagnosis
    kept = (it for it in diagnosis.findings if (it.code, it.gpu) not in added)
    return replace(diagnosis, findings=(*kept, *added.values()))


def with_judgement(
    diagnosis: Diagnosis, judgement: Judgement, tracked: Iterable[Fault] = ()
) -> Diagnosis:
    """Add the checks, and a finding for each `failed` one that no tracked fault is about."""
    diagnosis = replace(diagnosis, checks=judgement)
    if not judgement.found:
        return diagnosis
    covered = {(it.what, it.gpu or None) for it in tracked}
    found = (it.finding for it in judgement.found if (it.check, it.gpu) not in covered)
    told = {(it.code, it.gpu) for it in diagnosis.findings if it.code is Code.MEMORY_FAILED}
    return diagnosis.with_findings(*(it for it in found if it and (it.code, it.gpu) not in told))


def reported(
    report: AgentReport | AgentRows, node: Node, context: RemedyContext, judgement: Judgement
) -> list[Finding]:
    """Return the findings in an agent's report. An audit has no ledger, so it ignores releases."""
    found = [
        finding_of(with_names(fault, report, node), node, context)
        for fault in report.faults
        if not fault.recovered and counts_as_fault(fault, judgement)
    ]
    release = release_command(node.name, None, context.flags)
    return found + [finding_of_unknown(it, report, node, release) for it in report.unknowns]


def finding_of(
    fault: Fault,
    node: Node,
    context: RemedyContext,
    is_tracked: bool = False,
    recovered: bool = False,
    recurring: bool = False,
) -> Finding:
    release = f"`{release_command(node.name, fault if is_tracked else None, context.flags)}`"
    if recurring:
        remedy = (
            "This is the GPU's third fault in a week, so its quarantine does not end by itself. "
            f"Have the GPU checked or replaced. Then run {release}"
        )
    elif recovered:
        remedy = (
            f"Nothing to do: {fault.recovery_evidence}. The fault ends when the GPU has stayed "
            "healthy for the hold time. `gpuvigil status` shows how long that is."
        )
    elif is_harmless_by(context.xids, fault):
        remedy = (
            f"The policy lists XID {fault.xid} as harmless, but the agent judged it fatal. Check "
            f"that the agent has the same policy. To end this fault, run {release}"
        )
    elif fault.id.startswith((NO_DRIVER, TOO_FEW)):
        remedy = (
            "On the node, compare `nvidia-smi -L` and `lspci -d 10de:` with its Gres. If only "
            "lspci lists all GPUs, load the driver. If lspci lacks one, power cycle the node. "
            "Lower the Gres only if the node was built with fewer GPUs. To use the node as it "
            f"is, run {release}"
        )
    else:
        remedy = _steps_for(fault, node.runbook, context.xids)
        if is_tracked:
            remedy = remedies.with_step(remedy, _how_it_ends(fault, context.xids, release))
    return Finding(fault.code, described(fault), remedy, fault.gpu or None)


def released_note(fault: Fault, node: Node, context: RemedyContext) -> Finding:
    evidence = f"{described(fault)}; a person has released it, so the GPU can get work"
    return Finding(
        Code.FAULT_RELEASED,
        evidence,
        _steps_for(fault, node.runbook, context.xids),
        fault.gpu or None,
    )


def short_fix(fault: Fault, policy: XidPolicy) -> str:
    """Return the fix in a few words, as for an alert."""
    if check := CHECKS.get(fault.what):
        return check.fix
    if _survived_a_reboot(fault):
        return "power cycle the node; if that does not help, have the GPU replaced"
    return Fix.REBOOT.value if needs_reboot(fault) else fix_for_xid(fault.xid, policy)[1]


def _steps_for(fault: Fault, runbook: Runbook, policy: XidPolicy) -> str:
    gpu = fault.gpu or f"{fault.pci}.0"
    if check := CHECKS.get(fault.what):
        return check.remedy(runbook, gpu)
    if _survived_a_reboot(fault):
        return remedies.after_failed_reboot(runbook)
    if fault.code is Code.DRIVER_HUNG:
        return remedies.reboot(
            runbook, "Reboot the node. Nothing else ends a process that is stuck in the driver."
        )
    fix, advice = fix_for_xid(OFF_THE_BUS if fault.code is Code.GPU_LOST else fault.xid, policy)
    if fix is Fix.RESET and needs_reboot(fault):
        return remedies.reboot(runbook, "Reboot the node.")
    lead = f"{advice[0].upper()}{advice[1:]}."
    if fix is Fix.REBOOT:
        return remedies.reboot(runbook, lead)
    return remedies.reset_gpu(runbook, gpu, lead)


def _how_it_ends(fault: Fault, policy: XidPolicy, release: str) -> str:
    if fault.code is Code.MEMORY_FAILED:
        when = "the GPU has been replaced"
    elif fault.check:
        when = f"the check {fault.check} passes again"
    elif _survived_a_reboot(fault):
        when = "the GPU is healthy again"
    elif needs_reboot(fault) or fix_for_xid(fault.xid, policy)[0] is Fix.REBOOT:
        when = "the GPU is healthy after the reboot"
    else:
        return (
            "After a reboot, the fault ends by itself. After a reset, run `gpuvigil status`. If it "
            f"shows no recovery, but the GPU works, run {release}"
        )
    return f"The fault ends by itself when {when}. To let jobs use the broken GPU, run {release}"


def _survived_a_reboot(fault: Fault) -> bool:
    return fault.after_reboot or fault.recovery_evidence == REBOOTED
