"""Formats `gpuvigil status` for a terminal."""

from collections import Counter
from collections.abc import Iterator

from gpuvigil.core.health.fault_names import described, release_command, status_command
from gpuvigil.core.history.incident import named
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import State
from gpuvigil.core.model.ledger import Attempt
from gpuvigil.core.model.remediation import Remediation
from gpuvigil.core.model.status import FindingStatus, NodeStatus, WatchStatus
from gpuvigil.core.monitoring.remedies import step_lines
from gpuvigil.core.overview import Overview
from gpuvigil.core.text import counted, span
from gpuvigil.formats.text import printable
from gpuvigil.report.times import Stamps
from gpuvigil.storage.ledger_json import unpack_evidence

_TAIL = 12
_MOST_NODES = 50


def status_table(overview: Overview, stamp: Stamps, node: str | None, whole: bool) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(overview, stamp, node, whole))


def steps_done(attempt: Attempt) -> list[bool]:
    return [step < attempt.step + attempt.issued for step in range(len(attempt.steps))]


def _lines(overview: Overview, stamp: Stamps, only: str | None, whole: bool) -> Iterator[str]:
    yield from _head(overview)
    nodes = overview.nodes(only)
    shown = nodes if whole else nodes[:_MOST_NODES]
    for node in shown:
        yield ""
        yield from _node(overview, stamp, node, with_remedies=bool(only))
    if len(shown) < len(nodes):
        yield ""
        yield f"{counted(len(nodes) - len(shown), 'more node')}: give --full to see them."
    attempts = [it for it in overview.ledger.attempts if only in (None, it.node)]
    for attempt in attempts:
        yield ""
        yield from _attempt(attempt, stamp)
        if only:
            yield from _evidence(attempt, whole)
    if (attempts or nodes) and not only:
        yield ""
        command = status_command("NODE", overview.flags)
        yield f"`{command}` shows all steps, and the evidence of each repair."


def _head(overview: Overview) -> Iterator[str]:
    watch = overview.watch
    if overview.switched_off:
        yield f"All repairs are off, and no mark is changed: {overview.switched_off}."
    if not watch:
        counts = [count.gpus for count in overview.ledger.counts.values()]
        yield f"{counted(sum(counts), 'GPU')} remembered on {counted(len(counts), 'node')}."
        yield "No watch has stored its findings here. Check the fleet with `gpuvigil audit`."
        return
    age = span(overview.age or 0)
    if overview.is_stale:
        yield f"OLD DATA: no watch has written for {age}. Start it again."
    flags = ["--repair"] * watch.repair + ["--quarantine"] * watch.quarantine
    flags += ["--remediate"] * watch.remediate
    source = f"a watch with {' and '.join(flags)}" if flags else "a watch that changes nothing"
    yield f"{_node_counts(watch)}. From {source}, {age} ago."
    for budget in watch.budgets if watch.quarantine else ():
        whose = f"the pool {budget.pool}" if budget.pool else "the fleet"
        yield f"Quarantine budget of {whose}: {budget.used} of {counted(budget.most, 'node')} used."
    if watch.history_error:
        yield f"The history is not stored: {watch.history_error}"
    for finding in watch.findings:
        yield from _finding(finding, "", with_remedy=True)


def _node_counts(watch: WatchStatus) -> str:
    states = Counter(node.state for node in watch.nodes)
    states.update({state: len(names) for state, names in watch.others.items()})
    parts = ", ".join(f"{states[it]:,} {it}" for it in State if states[it])
    degraded = sum(
        any(it.severity == Severity.DEGRADED for it in node.checks) for node in watch.nodes
    )
    parts += f"; {degraded:,} degraded" if degraded else ""
    return f"{counted(states.total(), 'node')}: {parts}".removesuffix(": ")


def _node(
    overview: Overview, stamp: Stamps, node: NodeStatus, with_remedies: bool
) -> Iterator[str]:
    held, marks = overview.ledger.quarantines.get(node.name), overview.marks.get(node.name, ())
    state = f"{node.state}: {node.reason}" if node.reason else node.state
    since = f"quarantined since {stamp(held.since)}" if held else ""
    facts = (state or "not checked by a watch", since)
    host = f" ({node.host})" if node.host else ""
    yield f"{node.name}{host}  {', '.join(filter(None, facts))}"

    findings = {finding.evidence: finding for finding in node.findings}
    for it in node.faults:
        evidence = described(it.fault)
        yield f"  {it.fault.code}: {evidence}"
        yield f"    recovery: {overview.recovery(node, it)}"
        same = [findings.pop(key) for key in [*findings] if key.startswith(evidence)]
        if with_remedies and same:
            yield from _remedy("    fix: ", same[0].remedy)
        elif not it.released:
            command = release_command(node.name, it.fault, overview.flags)
            yield f"    to use it anyway: `{command}`"
    for finding in findings.values():
        yield from _finding(finding, "  ", with_remedies)
    yield from _checks(node, with_remedies)
    yield from _affected(node)

    yield from (f"  mark: {mark}" for mark in marks)
    if not marks and (node.faults or node.state == State.FAULTY):
        yield f"  no mark: {overview.why_no_mark(node)}"
    elif node.name in overview.left_alone:
        yield f"  left alone: {overview.left_alone[node.name]}"
    elif node.refusal not in ("", "faulty"):
        yield f"  not changed ({node.refusal}): {node.refusal_detail}"
    yield from _remediation(overview.remediations.get(node.name), stamp)
    if step := overview.next_step(node)[0]:
        yield from _remedy("  next: ", step)
    elif node.state in (State.FAULTY, State.BLIND, State.UNKNOWN):
        yield "  next: see its findings in the watch's report, or audit this node"


def _remediation(it: Remediation | None, stamp: Stamps) -> Iterator[str]:
    if it:
        yield f"  remediation: {it.step} since {stamp(it.since)}"
        yield from [f"    {it.wait.detail}"] if it.wait.detail else ()


def _affected(node: NodeStatus) -> Iterator[str]:
    for it in node.affected:
        of_gpu = f" of {it.gpu}" if it.gpu and len(node.affected) > 1 else ""
        yield f"  affected by {it.code}{of_gpu}: {named(it.workloads, it.process)}"


def _checks(node: NodeStatus, with_remedies: bool) -> Iterator[str]:
    """A failed check is shown by its fault."""
    for check in (it for it in node.checks if it.severity != Severity.FAILED):
        yield f"  {check.check} ({check.severity}): {check.evidence}"
        if with_remedies:
            yield from _remedy("    fix: ", check.remedy)
    if with_remedies and node.checks_skipped:
        yield f"  checks not judged: {', '.join(node.checks_skipped)}"


def _finding(finding: FindingStatus, indent: str, with_remedy: bool) -> Iterator[str]:
    yield f"{indent}{finding.code}: {finding.evidence}"
    if with_remedy:
        yield from _remedy(f"{indent}  fix: ", finding.remedy)


def _remedy(label: str, remedy: str) -> Iterator[str]:
    for number, line in enumerate(step_lines(remedy)):
        yield (" " * len(label) if number else label) + line


def _attempt(attempt: Attempt, stamp: Stamps) -> Iterator[str]:
    outcome = attempt.outcome or "in progress"
    yield f"{stamp(attempt.started)}  {attempt.node}  {outcome}  (by {attempt.by})"
    yield f"  {attempt.code}: {attempt.finding}"
    for component, done in zip(attempt.steps, steps_done(attempt), strict=True):
        yield f"  [{'x' if done else ' '}] restart the {component.role} {component.name}"
    if attempt.result:
        yield f"  {attempt.result}"


def _evidence(attempt: Attempt, whole: bool) -> Iterator[str]:
    texts = unpack_evidence(attempt.evidence)
    if not texts:
        yield "  Its evidence was deleted to make room for newer attempts."
    for title, text in texts.items():
        lines = text.splitlines() or ["(empty)"]
        shown = lines if whole else lines[-_TAIL:]
        part = f" (last {_TAIL} of {len(lines)} lines; see --full)" if shown != lines else ""
        yield f"  --- {title}{part}"
        yield from (f"  {line.expandtabs()}" for line in shown)
