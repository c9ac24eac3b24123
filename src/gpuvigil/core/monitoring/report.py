"""Combines the diagnoses of all nodes into one report with one verdict."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks.judgement import Judgement
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.inventory import Inventory, State
from gpuvigil.core.monitoring.diagnosis import Device, Diagnosis
from gpuvigil.core.text import counted, natural_order

_BY_KIND = {Kind.GPU: State.FAULTY, Kind.MONITORING: State.BLIND, Kind.SIGHT: State.UNKNOWN}
_STATES = {code: _BY_KIND[code.kind] for code in Code if code.kind in _BY_KIND}


class Verdict(StrEnum):
    OK = "ok"
    FAILING = "failing"
    UNKNOWN = "unknown"


class AuditRequirements(Struct, frozen=True):
    """What the user requires of the whole fleet."""

    expect_total: int | None = None
    strict: bool = False
    fail_on: str = Severity.FAILED.value


class Counts(Struct, frozen=True):
    """Counts of physical GPUs. None means unknown."""

    expected: int | None
    exported: int | None
    fresh: int | None
    scraped: int | None


class NodeReport(Struct, frozen=True):
    name: str
    state: State
    reason: str | None
    expected_from: str | None
    gpus: Counts
    devices: tuple[Device, ...]
    findings: tuple[Finding, ...]
    checks: Judgement = Judgement()


class Report(Struct, frozen=True):
    time: datetime
    verdict: Verdict
    platform: str
    detected_by: str
    not_checked: tuple[str, ...]
    gpus: Counts
    findings: tuple[Finding, ...]
    nodes: tuple[NodeReport, ...]


def conclude(
    inventory: Inventory,
    diagnoses: Iterable[Diagnosis],
    requirements: AuditRequirements,
    time: datetime,
) -> Report:
    ordered = _count_once(sorted(diagnoses, key=lambda each: natural_order(each.node.name)))
    nodes = tuple(_node_report(diagnosis, requirements) for diagnosis in ordered)
    included = [node for node in nodes if node.state is not State.EXCLUDED]
    gpus = _fleet_counts(included, requirements)
    findings = (*inventory.findings, *_fleet_findings(inventory, included, gpus, requirements))
    not_checked = tuple(_not_checked(included, gpus))
    return Report(
        time,
        _verdict(included, findings, gpus, not_checked, requirements),
        inventory.platform,
        inventory.detected_by,
        not_checked,
        gpus,
        tuple(sorted(findings, key=Finding.sort_key)),
        nodes,
    )


def _count_once(diagnoses: Sequence[Diagnosis]) -> Iterator[Diagnosis]:
    """Count a GPU once if several targets serve it, and add a finding to each of them."""
    uuids = [it.uuid for diagnosis in diagnoses for it in diagnosis.devices if it.exported]
    if len(set(uuids)) == len(uuids):
        yield from diagnoses
        return
    servers = defaultdict[str, list[str]](list)
    for diagnosis in diagnoses:
        for device in diagnosis.devices:
            if device.exported:
                servers[device.uuid].append(diagnosis.node.name)

    for diagnosis in diagnoses:
        node = diagnosis.node
        exported = [device.uuid for device in diagnosis.devices if device.exported]
        shared = [uuid for uuid in exported if len(servers[uuid]) > 1]
        if not shared:
            yield diagnosis
            continue
        other = next(name for name in servers[shared[0]] if name != node.name)
        evidence = f"it serves the same {counted(len(shared), 'GPU')} as {other}"
        remedy = (
            "These targets reach the same exporter or hostengine, so one host may not have been "
            "checked. Check their addresses, and each exporter's `--remote-hostengine-info`."
        )
        counted_elsewhere = {uuid for uuid in shared if servers[uuid][0] != node.name}
        short = counted_elsewhere and len(exported) - len(counted_elsewhere) < (node.expected or 0)
        yield replace(
            diagnosis,
            devices=tuple(d for d in diagnosis.devices if d.uuid not in counted_elsewhere),
        ).with_findings(Finding(Code.GPU_MISSING if short else Code.SAMPLED_ONLY, evidence, remedy))


def _node_report(diagnosis: Diagnosis, requirements: AuditRequirements) -> NodeReport:
    node = diagnosis.node
    gpus = _node_counts(diagnosis)
    findings = list(diagnosis.findings)
    if node.expected is None and gpus.exported and requirements.expect_total is None:
        findings.append(
            Finding(
                Code.COUNT_UNKNOWN,
                "the expected number of GPUs is unknown, so a missing GPU cannot be detected",
                f"Give the node's count with `{node.runbook.state_count}`, or the whole fleet's "
                "with `--expect-total N`.",
            )
        )
    return NodeReport(
        node.name,
        state_of(diagnosis),
        node.unavailable.reason if node.unavailable else None,
        node.expected_from,
        gpus,
        diagnosis.devices,
        tuple(sorted(findings, key=Finding.sort_key)),
        Judgement(skipped=()) if node.is_excluded else diagnosis.checks,
    )


def _node_counts(diagnosis: Diagnosis) -> Counts:
    expected = diagnosis.node.expected
    if not diagnosis.seen:
        return Counts(expected, None, None, None)
    exported = [device for device in diagnosis.devices if device.exported]
    if not exported:
        fresh, scraped = diagnosis.watched, diagnosis.asked_prometheus
        return Counts(expected, 0, 0 if fresh else None, 0 if scraped else None)
    return Counts(
        expected,
        len(exported),
        _known_sum(device.fresh for device in exported),
        _known_sum(device.scraped for device in exported),
    )


def state_of(diagnosis: Diagnosis) -> State:
    states = {_STATES[it.code] for it in diagnosis.findings if it.code in _STATES}
    if diagnosis.node.unavailable:
        states.add(diagnosis.node.unavailable.state)
    return next(state for state in State if state in states) if states else State.OK


def _known_sum(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _fleet_counts(nodes: Sequence[NodeReport], requirements: AuditRequirements) -> Counts:
    expected = _known_sum(node.gpus.expected for node in nodes)
    if requirements.expect_total is not None:
        expected = max(expected or 0, requirements.expect_total)
    elif any(node.gpus.expected is None for node in nodes):
        expected = None
    return Counts(
        expected,
        _known_sum(node.gpus.exported for node in nodes),
        _known_sum(node.gpus.fresh for node in nodes),
        _known_sum(node.gpus.scraped for node in nodes),
    )


def _fleet_findings(
    inventory: Inventory, nodes: Sequence[NodeReport], gpus: Counts, requirements: AuditRequirements
) -> Iterator[Finding]:
    if not nodes and not inventory.findings:
        yield Finding(
            Code.NO_GPUS_FOUND,
            f"there is no GPU to audit (source: {inventory.detected_by})",
            "Name the exporters, as in `gpuvigil audit HOST:9400`, or choose a `--platform`.",
        )
    if not inventory.findings and _most_exported(nodes) < (requirements.expect_total or 0):
        yield Finding(
            Code.GPU_MISSING,
            f"{counted(gpus.exported or 0, 'GPU')} exported, "
            f"{requirements.expect_total:,} expected",
            "Fix the findings on single nodes first. If GPUs are still missing, look for a node "
            "that is not in this report, or give `--expect-gpus` to see which node has too few.",
        )


def _most_exported(nodes: Sequence[NodeReport]) -> float:
    """Return how many GPUs could be exported. A GPU that we cannot see may not be missing."""
    return sum(
        (node.gpus.expected or math.inf) if node.gpus.exported is None else node.gpus.exported
        for node in nodes
    )


def _not_checked(nodes: Sequence[NodeReport], gpus: Counts) -> Iterator[str]:
    if gpus.expected is None:
        yield "counted"
    present = [node for node in nodes if node.state not in (State.DOWN, State.PAUSED)]
    exported = [device for node in present for device in node.devices if device.exported]
    for link in ("fresh", "scraped"):
        proofs = (gpus, *(node.gpus for node in present), *exported)
        if any(getattr(proof, link) is None for proof in proofs):
            yield link


def _verdict(
    nodes: Sequence[NodeReport],
    findings: Sequence[Finding],
    gpus: Counts,
    not_checked: Sequence[str],
    requirements: AuditRequirements,
) -> Verdict:
    states = {node.state for node in nodes}
    kinds = {finding.kind for finding in findings}
    if states & {State.BLIND, State.FAULTY} or Kind.MONITORING in kinds:
        return Verdict.FAILING
    if requirements.fail_on == Severity.DEGRADED and any(node.checks.degraded for node in nodes):
        return Verdict.FAILING
    if (
        states & {State.DOWN, State.PAUSED, State.UNKNOWN}
        or Kind.SIGHT in kinds
        or not gpus.exported
    ):
        return Verdict.UNKNOWN
    if requirements.strict and not_checked:
        return Verdict.UNKNOWN
    return Verdict.OK
