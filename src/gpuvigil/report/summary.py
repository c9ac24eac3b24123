"""Computes the headline and the groups of findings for the table and the HTML page."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from gpuvigil.core.model.findings import RANK, Code, Finding, Kind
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
    MISSING = "not exported"
    FROZEN = "frozen"
    INCOMPLETE = "incomplete or wrong"
    UNSCRAPED = "not in Prometheus"
    UNSEEN = "could not be seen"
    AWAY = "paused or down"


@dataclass(frozen=True)
class Group:
    """All findings of one code."""

    code: Code
    nodes: list[str]
    evidence: dict[str, list[str]]
    """Each evidence text, with the nodes that have it."""
    remedies: dict[str, list[str]]

    @property
    def scope(self) -> str:
        return WHOLE_FLEET if self.nodes == [WHOLE_FLEET] else counted(len(self.nodes), "node")


def gpu_states(node: NodeReport) -> Iterator[tuple[GpuDisplayState, Device | None]]:
    """Yield a state for each GPU that exists or should exist."""
    if node.state is State.EXCLUDED:
        return
    if node.state in (State.DOWN, State.PAUSED):
        absent = GpuDisplayState.AWAY
    else:
        absent = GpuDisplayState.UNSEEN if node.gpus.exported is None else GpuDisplayState.MISSING
    for device in node.devices:
        yield _gpu_state(device, node, absent), device
    for _ in range(len(node.devices), node.gpus.expected or 0):
        yield absent, None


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


def count_gpu_states(report: Report) -> Counter[GpuDisplayState]:
    return Counter(mark for node in report.nodes for mark, _ in gpu_states(node))


def headline(report: Report) -> str:
    """Return a headline such as "142 of 144 GPUs proven". It claims only what was checked."""
    counts = count_gpu_states(report)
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
    by_code = defaultdict[Code, list[tuple[str, Finding]]](list)
    for finding in report.findings:
        by_code[finding.code].append((WHOLE_FLEET, finding))
    for node in report.nodes:
        for finding in node.findings:
            by_code[finding.code].append((node.name, finding))
    return [
        Group(
            code,
            list(dict.fromkeys(name for name, _ in found)),
            _names_by_text([(finding.evidence, name) for name, finding in found]),
            _names_by_text([(finding.remedy, name) for name, finding in found]),
        )
        for code, found in sorted(by_code.items(), key=lambda item: RANK[item[0]])
    ]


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
