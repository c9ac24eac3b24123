"""What a watch tells the world."""

from collections.abc import Callable, Iterator
from enum import StrEnum

from msgspec import Struct

from gpuvigil.core.findings import Code, Finding, Kind


class Happening(StrEnum):
    RAISED = "raised"
    CLEARED = "cleared"
    ACTED = "acted"
    REFUSED = "refused"
    PROPOSED = "proposed"


class Event(Struct, frozen=True, omit_defaults=True):
    event: Happening
    node: str | None
    """None for the whole fleet."""
    code: str
    detail: str
    action: str | None = None
    """With `acted`: restart-hostengine, restart-exporter, cured, failed or stopped."""
    reason: str | None = None
    """With `refused` and `proposed`."""


Emit = Callable[[Event], None]


def changes(
    node: str | None, before: tuple[Finding, ...], after: tuple[Finding, ...]
) -> Iterator[Event]:
    old, new = _by_code(before), _by_code(after)
    for code, finding in old.items():
        if code not in new:
            yield Event(Happening.CLEARED, node, code, f"no longer so: {finding.evidence}")
    for code, finding in new.items():
        if code not in old:
            yield Event(Happening.RAISED, node, code, finding.evidence)


def _by_code(findings: tuple[Finding, ...]) -> dict[Code, Finding]:
    first: dict[Code, Finding] = {}
    for finding in sorted(findings, key=Finding.sort_key):
        if finding.kind is not Kind.NOTE and finding.code is not Code.UNDECIDED:
            first.setdefault(finding.code, finding)
    return first
