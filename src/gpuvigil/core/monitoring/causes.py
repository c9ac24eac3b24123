"""Finds the cause of a node's symptoms: the driver, the hostengine or the exporter."""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.inventory import State, Unavailability
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.text import counted

NO_METRICS_CODES = frozenset(
    {
        Code.EXPORTER_MISSING,
        Code.EXPORTER_RESTARTING,
        Code.EXPORTER_DOWN,
        Code.EXPORTER_HUNG,
        Code.EXPORTER_EMPTY,
        Code.EXPORTER_FROZEN,
        Code.GPU_MISSING,
    }
)
"""Symptoms that the driver or the hostengine can cause."""


class HostengineStatus(Struct, frozen=True):
    gpus: int | None
    """Also 0 if the hostengine has no NVML or does not answer. None if we cannot tell."""
    detail: str


class LogPattern(Enum):
    VERSION_MISMATCH = auto()
    NO_NVML = auto()
    STARTED_EMPTY = auto()
    STOPPED_AFTER_XID = auto()


class LogMatch(Struct, frozen=True):
    pattern: LogPattern
    quote: str
    """The name of the log, and the line."""


class Diagnostics(Struct, frozen=True):
    """What the hostengine and the logs say about a node with no metrics."""

    hostengine: HostengineStatus
    log_match: LogMatch | None = None


def needs_diagnostics(diagnosis: Diagnosis) -> bool:
    return bool(diagnosis.problems & NO_METRICS_CODES - {Code.EXPORTER_MISSING})


def explain(diagnosis: Diagnosis, diagnostics: Diagnostics | None = None) -> Diagnosis:
    findings = list(diagnosis.findings)
    if diagnosis.problems & NO_METRICS_CODES:
        if diagnostics and _has_stopped(diagnosis, diagnostics):
            diagnosis = replace(diagnosis, may_be_hung=True)
        findings = [
            *diagnosis.node.suspects,
            *(_with_cause(diagnosis, diagnostics) if diagnostics else findings),
        ]

    causes = (Code.PAUSED_TOO_LONG, Code.DRIVER_NOT_READY, Code.HOSTENGINE_BLIND)
    ranked = sorted(findings, key=Finding.sort_key)
    first = next((it for it in ranked if it.kind is Kind.GPU or it.code in causes), None)
    if not first:
        return replace(diagnosis, findings=tuple(findings))
    deferred = {
        *NO_METRICS_CODES,
        Code.FIELD_MISSING,
        Code.VALUE_WRONG,
        *(causes if first.kind is Kind.GPU else ()),
    }
    defer = f"First fix this node's finding {first.code}. Until then, do not restart the exporter."
    findings = [replace(it, remedy=defer) if it.code in deferred else it for it in findings]
    return replace(diagnosis, findings=tuple(findings))


def allow_for_start(diagnosis: Diagnosis) -> Diagnosis:
    """Report a node that has just started as paused, unless it restarts again and again."""
    node = diagnosis.node
    trouble = [it for it in diagnosis.findings if it.kind is Kind.MONITORING]
    lasting = (Code.EXPORTER_RESTARTING, Code.PAUSED_TOO_LONG)
    if not node.starting or not trouble or any(it.code in lasting for it in trouble):
        return diagnosis
    return replace(
        diagnosis,
        node=replace(node, unavailable=Unavailability(State.PAUSED, node.starting)),
        findings=tuple(it for it in diagnosis.findings if it.kind is not Kind.MONITORING),
        devices=tuple(
            replace(it, exported=False, fresh=False, scraped=None) for it in diagnosis.devices
        ),
    )


def _some_work(diagnosis: Diagnosis) -> bool:
    return any(device.exported and device.fresh is not False for device in diagnosis.devices)


def _has_stopped(diagnosis: Diagnosis, diagnostics: Diagnostics) -> bool:
    """Return whether DCGM stopped after an XID. It then still lists its GPUs, from a cache."""
    says_so = (
        diagnostics.log_match is not None
        and diagnostics.log_match.pattern is LogPattern.STOPPED_AFTER_XID
    )
    return says_so and not _some_work(diagnosis)


def _with_cause(diagnosis: Diagnosis, diagnostics: Diagnostics) -> list[Finding]:
    runbook, hostengine = diagnosis.node.runbook, diagnostics.hostengine
    some_work = _some_work(diagnosis)
    # A log line may be old. Current metrics and the hostengine's answer count more.
    log_match = None if some_work or hostengine.gpus is not None else diagnostics.log_match
    if diagnostics.log_match and _has_stopped(diagnosis, diagnostics):
        evidence = f"the hostengine needs a restart: {diagnostics.log_match.quote}"
        cause = Finding(Code.HOSTENGINE_BLIND, evidence, remedies.after_xid(runbook))
    elif log_match and log_match.pattern is LogPattern.VERSION_MISMATCH:
        lead = (
            "The driver's library and its kernel module have different versions. Reboot the "
            "node. Do the steps below only if metrics are still missing after that."
        )
        cause = Finding(
            Code.DRIVER_NOT_READY, log_match.quote, remedies.ordered_restart(runbook, lead)
        )
    elif hostengine.gpus == 0:
        remedy = (
            remedies.careful_restart(runbook, hostengine_first=True)
            if some_work
            else remedies.ordered_restart(runbook)
        )
        cause = Finding(Code.HOSTENGINE_BLIND, hostengine.detail, remedy)
    elif log_match and log_match.pattern is LogPattern.NO_NVML:
        evidence = f"the hostengine has no NVML: {log_match.quote}"
        cause = Finding(Code.HOSTENGINE_BLIND, evidence, remedies.ordered_restart(runbook))
    else:
        return [_with_diagnostics(it, diagnosis, diagnostics) for it in diagnosis.findings]
    return [cause, *diagnosis.findings]


def _with_diagnostics(finding: Finding, diagnosis: Diagnosis, diagnostics: Diagnostics) -> Finding:
    if finding.code not in NO_METRICS_CODES:
        return finding
    node, hostengine, log_match = diagnosis.node, diagnostics.hostengine, diagnostics.log_match
    if hostengine.gpus is None:
        if finding.code is not Code.EXPORTER_EMPTY:
            return finding
        said = f"it is not known whether the hostengine has GPUs: {hostengine.detail}"
        if log_match:
            said = (
                f"the exporter started without GPUs and keeps that list ({log_match.quote}); {said}"
            )
        return replace(finding, evidence=f"{finding.evidence}; {said}")

    said = f"the hostengine lists {counted(hostengine.gpus, 'GPU')}"
    remedy = finding.remedy
    if hostengine.gpus < (node.expected or 0) and not diagnosis.may_be_hung:
        remedy = remedies.careful_restart(node.runbook, finding.code is Code.GPU_MISSING)
    elif finding.code is Code.EXPORTER_EMPTY:
        said += ", but the exporter started without GPUs and does not look again"
        remedy = remedies.restart(
            node.runbook, "The hostengine works, so restart only the exporter."
        )
    return replace(finding, evidence=f"{finding.evidence}; {said}", remedy=remedy)
