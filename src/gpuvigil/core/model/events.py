"""The events that a watch logs: findings that come and go, actions and refusals."""

from collections.abc import Callable, Iterator
from enum import StrEnum

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Finding, Kind, needs_action


class EventType(StrEnum):
    RAISED = "raised"
    CLEARED = "cleared"
    ACTED = "acted"
    REFUSED = "refused"
    PROPOSED = "proposed"
    REMOVED = "removed"
    AFFECTED = "affected"
    WAITING = "waiting"


class Event(Struct, frozen=True, omit_defaults=True):
    event: EventType
    node: str | None
    """None for the whole fleet."""
    code: str
    detail: str
    action: str | None = None
    """With `acted`: a restart or its outcome, a change of a mark, or a remediation's step."""
    reason: str | None = None
    """With `refused` and `proposed`."""
    remedy: str | None = None
    """With `raised`."""
    workloads: tuple[str, ...] | None = None
    """With `affected`."""


Emit = Callable[[Event], None]


def changes(
    node: str | None, before: tuple[Finding, ...], after: tuple[Finding, ...]
) -> Iterator[Event]:
    old, new = _by_subject(before), _by_subject(after)
    for subject, finding in old.items():
        if subject not in new:
            yield Event(EventType.CLEARED, node, finding.code, f"ended: {finding.evidence}")
    for subject, finding in new.items():
        # A GPU that fails again during its hold keeps its finding, but needs a person again.
        if subject not in old or (
            needs_action(finding.remedy) and not needs_action(old[subject].remedy)
        ):
            yield Event(
                EventType.RAISED, node, finding.code, finding.evidence, remedy=finding.remedy
            )


def removal(node: str, findings: tuple[Finding, ...]) -> Event:
    """Return the event for a node that has left its list. That does not end its findings."""
    detail = "it is no longer in the list of targets, so it is not checked"
    if codes := dict.fromkeys(code for code, _ in _by_subject(findings)):
        detail += f"; it still had {', '.join(codes)}"
    return Event(EventType.REMOVED, node, "target-removed", detail)


def _by_subject(findings: tuple[Finding, ...]) -> dict[tuple[Code, str], Finding]:
    """Keep one finding for each code, and one for each broken GPU."""
    first: dict[tuple[Code, str], Finding] = {}
    for finding in sorted(findings, key=Finding.sort_key):
        is_news = finding.kind is not Kind.NOTE or finding.code is Code.POLICY_INVALID
        if is_news and finding.code is not Code.UNDECIDED:
            # The evidence for a GPU with no known UUID starts with its address.
            gpu = finding.gpu or finding.evidence.partition(": ")[0]
            first.setdefault((finding.code, gpu if finding.kind is Kind.GPU else ""), finding)
    return first
