"""From a node's symptoms to the first broken link of its chain."""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.inventory import Absence, State
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.text import counted

DARKNESS = frozenset(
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
"""Symptoms whose cause can lie before the exporter."""


class EngineAnswer(Struct, frozen=True):
    gpus: int | None
    """0 also for one that has no NVML or never answers. None if we cannot tell."""
    detail: str


class Hint(Enum):
    VERSION_MISMATCH = auto()
    NO_NVML = auto()
    STARTED_EMPTY = auto()
    STOPPED_AFTER_XID = auto()


class Clue(Struct, frozen=True):
    hint: Hint
    quote: str
    """Whose log it is, and the line."""


class Testimony(Struct, frozen=True):
    """What the hostengine and the logs say about a dark node."""

    engine: EngineAnswer
    clue: Clue | None = None


def needs_testimony(diagnosis: Diagnosis) -> bool:
    return bool(diagnosis.problems & DARKNESS - {Code.EXPORTER_MISSING})


def explain(diagnosis: Diagnosis, testimony: Testimony | None = None) -> Diagnosis:
    findings = list(diagnosis.findings)
    if diagnosis.problems & DARKNESS:
        if testimony and _has_stopped(diagnosis, testimony):
            diagnosis = replace(diagnosis, may_be_hung=True)
        findings = [
            *diagnosis.node.suspects,
            *(_weigh(diagnosis, testimony) if testimony else findings),
        ]

    causes = (Code.PAUSED_TOO_LONG, Code.DRIVER_NOT_READY, Code.HOSTENGINE_BLIND)
    ranked = sorted(findings, key=Finding.sort_key)
    first = next((it for it in ranked if it.kind is Kind.GPU or it.code in causes), None)
    if not first:
        return replace(diagnosis, findings=tuple(findings))
    deferred = {
        *DARKNESS,
        Code.FIELD_MISSING,
        Code.VALUE_WRONG,
        *(causes if first.kind is Kind.GPU else ()),
    }
    defer = f"Deal with {first.code} first: a restart before that is useless or harmful."
    findings = [replace(it, remedy=defer) if it.code in deferred else it for it in findings]
    return replace(diagnosis, findings=tuple(findings))


def excuse_start(diagnosis: Diagnosis) -> Diagnosis:
    """What has only just started is not yet broken, unless it keeps starting."""
    node = diagnosis.node
    trouble = [it for it in diagnosis.findings if it.kind is Kind.MONITORING]
    lasting = (Code.EXPORTER_RESTARTING, Code.PAUSED_TOO_LONG)
    if not node.starting or not trouble or any(it.code in lasting for it in trouble):
        return diagnosis
    return replace(
        diagnosis,
        node=replace(node, absence=Absence(State.PAUSED, node.starting)),
        findings=tuple(it for it in diagnosis.findings if it.kind is not Kind.MONITORING),
        devices=tuple(
            replace(it, exported=False, fresh=False, scraped=None) for it in diagnosis.devices
        ),
    )


def _some_work(diagnosis: Diagnosis) -> bool:
    return any(device.exported and device.fresh is not False for device in diagnosis.devices)


def _has_stopped(diagnosis: Diagnosis, testimony: Testimony) -> bool:
    """Such a hostengine still lists its GPUs, from its cache."""
    says_so = testimony.clue is not None and testimony.clue.hint is Hint.STOPPED_AFTER_XID
    return says_so and not _some_work(diagnosis)


def _weigh(diagnosis: Diagnosis, testimony: Testimony) -> list[Finding]:
    runbook, engine = diagnosis.node.runbook, testimony.engine
    some_work = _some_work(diagnosis)
    # A log may tell of a past that is over. Live data and the hostengine's own word are of now.
    clue = None if some_work or engine.gpus is not None else testimony.clue
    if testimony.clue and _has_stopped(diagnosis, testimony):
        evidence = f"the hostengine needs a restart: {testimony.clue.quote}"
        cause = Finding(Code.HOSTENGINE_BLIND, evidence, remedies.after_xid(runbook))
    elif clue and clue.hint is Hint.VERSION_MISMATCH:
        lead = "The driver's library and its module differ. Reboot the node to load the new one."
        cause = Finding(Code.DRIVER_NOT_READY, clue.quote, remedies.cure(runbook, lead))
    elif engine.gpus == 0:
        cure = remedies.careful_cure(runbook) if some_work else remedies.cure(runbook)
        cause = Finding(Code.HOSTENGINE_BLIND, engine.detail, cure)
    elif clue and clue.hint is Hint.NO_NVML:
        evidence = f"the hostengine has no NVML: {clue.quote}"
        cause = Finding(Code.HOSTENGINE_BLIND, evidence, remedies.cure(runbook))
    else:
        return [_with_testimony(it, diagnosis, testimony) for it in diagnosis.findings]
    return [cause, *diagnosis.findings]


def _with_testimony(finding: Finding, diagnosis: Diagnosis, testimony: Testimony) -> Finding:
    if finding.code not in DARKNESS:
        return finding
    node, engine, clue = diagnosis.node, testimony.engine, testimony.clue
    if engine.gpus is None:
        if finding.code is not Code.EXPORTER_EMPTY:
            return finding
        said = f"cannot tell whether the hostengine is blind: {engine.detail}"
        if clue:
            said = f"the exporter started without GPUs and keeps that list ({clue.quote}); {said}"
        return replace(finding, evidence=f"{finding.evidence}; {said}")

    said = f"the hostengine lists {counted(engine.gpus, 'GPU')}"
    remedy = finding.remedy
    if engine.gpus < (node.expected or 0) and not diagnosis.may_be_hung:
        remedy = remedies.careful_cure(node.runbook)
    elif finding.code is Code.EXPORTER_EMPTY:
        said += ", so the exporter has kept an empty list from its start"
        remedy = remedies.restart(node.runbook, "Leave the hostengine alone at first.")
    return replace(finding, evidence=f"{finding.evidence}; {said}", remedy=remedy)
