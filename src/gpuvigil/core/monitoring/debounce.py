"""Debounces a node's status: a watch shows a change only after it was seen twice."""

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.monitoring.diagnosis import Diagnosis

_Summary = tuple[object, frozenset[Code]]


class DebouncedStatus(Struct, frozen=True):
    shown: Diagnosis
    agreed_at: float
    """When a check last confirmed the shown status."""
    pending: _Summary | None = None
    """The different status that the last check found."""


def debounce(
    debounced: DebouncedStatus | None, latest: Diagnosis, now: float, longest_hold: float
) -> DebouncedStatus:
    if debounced is None:
        return DebouncedStatus(latest, now)
    old, new = _summary(debounced.shown), _summary(latest)
    known, problems = debounced.shown.problems, latest.problems
    is_first_result = Code.UNDECIDED in known and not problems
    new_fault = any(code.kind is Kind.GPU for code in problems - known)
    if new == old or is_first_result or new_fault or now - debounced.agreed_at > longest_hold:
        return DebouncedStatus(latest, now)
    # A finding is not cleared while the restarted exporter is still starting.
    is_restarting = bool(known) and latest.node.starting and latest.node.unavailable
    if Code.UNDECIDED in problems or is_restarting:
        return DebouncedStatus(debounced.shown, debounced.agreed_at)
    return (
        DebouncedStatus(latest, now)
        if new == debounced.pending
        else DebouncedStatus(debounced.shown, debounced.agreed_at, new)
    )


def _summary(diagnosis: Diagnosis) -> _Summary:
    unavailable = diagnosis.node.unavailable
    return unavailable and unavailable.state, diagnosis.problems
