"""Computes the headline and the groups of findings for the table and the HTML page."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from gpuvigil.core.checks.registry import CHECKS, fields_of
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import RANK, Code, Kind
from gpuvigil.core.model.inventory import State
from gpuvigil.core.monitoring.diagnosis import Device
from gpuvigil.core.monitoring.report import NodeReport, Report
from gpuvigil.core.text import counted

WHOLE_FLEET = "the fleet"
_NOT_CHECKED = {"counted": "the GPU count", "fresh": "freshness", "scraped": "Prometheus"}


class GpuDisplayState(StrEnum):
    """The state in which a report shows one GPU."""

    PROVEN = "proven"
    UNPROVEN = "exported, not proven fresh"
    FAULTY = "faulty"
    DEGRADED = "degraded"
    MISSING = "not exported"
    FROZEN = "frozen"
    INCOMPLETE = "incomplete or wrong"
    UNSCRAPED = "not in Prometheus"
    UNSEEN = "could not be seen"
    AWAY = "paused or down"


_SEEN = (GpuDisplayState.PROVEN, GpuDisplayState.UNPROVEN)


@dataclass(frozen=True)
class Group:
    """All findings of one code, or all results of one check with one severity."""

    code: str
    kind: str
    """The finding's kind, or the result's severity."""
    nodes: list[str]
    evidence: dict[str, list[str]]
    """Each evidence text, with the nodes that have it."""
    remedies: dict[str, list[str]]

    @property
    def scope(self) -> str:
        return WHOLE_FLEET if self.nodes == [WHOLE_FLEET] else counted(len(self.nodes), "node")


def gpu_states(
    node: NodeReport, with_checks: bool = True
) -> Iterator[tuple[GpuDisplayState, Device | None]]:
    """Yield a state for each GPU that exists or should exist."""
    if node.state is State.EXCLUDED:
        return
    if node.state in (State.DOWN, State.PAUSED):
        absent = GpuDisplayState.AWAY
    else:
        absent = GpuDisplayState.UNSEEN if node.gpus.exported is None else GpuDisplayState.MISSING
    degraded = {it.gpu for it in node.checks.degraded} if with_checks else ()
    for device in _by_index(node):
        state = _gpu_state(device, node, absent) if device else absent
        is_degraded = device and device.uuid in degraded and state in _SEEN
        yield GpuDisplayState.DEGRADED if is_degraded else state, device


def _by_index(node: NodeReport) -> list[Device | None]:
    """Put each GPU at its index. GPUs with no index, and then missing ones, fill the gaps."""
    numbered = [it for it in node.devices if it.index]
    missing = [None] * ((node.gpus.expected or 0) - len(node.devices))
    others = [*(it for it in node.devices if not it.index), *missing]
    placed: list[Device | None] = []
    for device in numbered:
        if others and device.index and device.index.isascii() and device.index.isdecimal():
            gap = max(0, int(device.index) - len(placed))
            placed, others = placed + others[:gap], others[gap:]
        placed.append(device)
    return placed + others


def _gpu_state(device: Device, node: NodeReport, absent: GpuDisplayState) -> GpuDisplayState:
    kinds = {finding.kind for finding in node.findings if finding.gpu == device.uuid}
    if Kind.GPU in kinds:
        return GpuDisplayState.FAULTY
    if not device.exported:
        return absent
    if device.fresh is False:
        return GpuDisplayState.FROZEN
    if device.scraped is False or any(it.code is Code.PAGE_REJECTED for it in node.findings):
        return GpuDisplayState.UNSCRAPED
    if Kind.MONITORING in kinds:
        return GpuDisplayState.INCOMPLETE
    if Kind.SIGHT in kinds:
        return GpuDisplayState.UNSEEN
    return GpuDisplayState.PROVEN if device.fresh else GpuDisplayState.UNPROVEN


def count_gpu_states(report: Report, with_checks: bool = True) -> Counter[GpuDisplayState]:
    return Counter(mark for node in report.nodes for mark, _ in gpu_states(node, with_checks))


def degraded_gpus(report: Report) -> int:
    return len({it.gpu for node in report.nodes for it in node.checks.degraded if it.gpu})


def headline(report: Report) -> str:
    """Return a headline such as "144 of 144 GPUs proven, 2 GPUs degraded"."""
    gpus = degraded_gpus(report)
    nodes = sum(any(not it.gpu for it in node.checks.degraded) for node in report.nodes)
    counts = (gpus, "GPU"), (nodes, "node")
    return ", ".join((_coverage(report), *(f"{counted(*it)} degraded" for it in counts if it[0])))


def _coverage(report: Report) -> str:
    """It claims only what was checked. A degraded GPU is still monitored."""
    counts = count_gpu_states(report, with_checks=False)
    total = max(counts.total(), report.gpus.expected or 0)
    if not total:
        return "no GPU seen"
    whole = counted(total, "GPU")
    if counts[GpuDisplayState.UNPROVEN] and not counts[GpuDisplayState.PROVEN]:
        return f"{report.gpus.exported or 0:,} of {whole} exported, none proven fresh"
    proven = f"{counts[GpuDisplayState.PROVEN]:,} of {whole} proven"
    if counts[GpuDisplayState.UNPROVEN]:
        return f"{proven}, {counts[GpuDisplayState.UNPROVEN]:,} more exported"
    return proven


def caveat(report: Report) -> str:
    """Say what was not checked, as in "Prometheus was not checked"."""
    parts = [_NOT_CHECKED[it] for it in report.not_checked]
    if len(parts) < 2:
        return "".join(f"{it} was not checked" for it in parts)
    return f"{', '.join(parts[:-1])} and {parts[-1]} were not checked"


def node_counts(report: Report) -> str:
    """Return a text such as "18 nodes: 4 blind, 14 ok"."""
    states = Counter(node.state for node in report.nodes)
    parts = [f"{states[state]:,} {state}" for state in State if states[state]]
    nodes = counted(len(report.nodes), "node")
    return f"{nodes}: {', '.join(parts)}" if parts else nodes


def groups(report: Report) -> list[Group]:
    """Return the findings, with the degraded checks between the problems and the notes."""
    rows = defaultdict[tuple[bool, float, str, str], list[tuple[str, str, str]]](list)
    for name, findings in (
        (WHOLE_FLEET, report.findings),
        *((it.name, it.findings) for it in report.nodes),
    ):
        for it in findings:
            rows[it.kind is Kind.NOTE, RANK[it.code], it.code, it.kind].append(
                (name, it.evidence, it.remedy)
            )
    for node in report.nodes:
        # A failed or released one is shown by its finding.
        for each in node.checks.found:
            if each.severity is not Severity.FAILED and not each.is_released:
                key = each.severity is Severity.NOTE, math.inf, each.check, each.severity
                rows[key].append((node.name, each.described, each.remedy))
    return [
        Group(
            code,
            kind,
            list(dict.fromkeys(name for name, _, _ in found)),
            _names_by_text([(evidence, name) for name, evidence, _ in found]),
            _names_by_text([(remedy, name) for name, _, remedy in found]),
        )
        for (_, _, code, kind), found in sorted(rows.items())
    ]


def skipped_checks(report: Report) -> dict[str, list[str]]:
    """Return the checks that were not judged, by the number of nodes as a text."""
    nodes = Counter(name for node in report.nodes for name in node.checks.skipped)
    return _names_by_text([(counted(nodes[name], "node"), name) for name in CHECKS if nodes[name]])


def lacking_fields(report: Report) -> dict[str, tuple[str, ...]]:
    """Return the fields that a counters file needs for each check that was skipped without them."""
    lacking = {name for node in report.nodes for name in node.checks.lacking_fields}
    return {name: fields_of(*check.needs) for name, check in CHECKS.items() if name in lacking}


def unavailable_nodes(report: Report) -> dict[str, list[str]]:
    """Return the nodes that are excluded, down or paused, by reason."""
    return _names_by_text(
        [(f"{node.state}: {node.reason}", node.name) for node in report.nodes if node.reason]
    )


def _names_by_text(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    names = defaultdict[str, list[str]](list)
    for text, name in dict.fromkeys(pairs):
        names[text].append(name)
    return names
