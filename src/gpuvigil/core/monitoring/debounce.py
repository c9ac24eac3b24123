"""What a watch shows of a node. It changes only on repeated evidence, so it does not flap."""

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.monitoring.diagnosis import Diagnosis

_Summary = tuple[object, frozenset[Code]]


class DebouncedStatus(Struct, frozen=True):
    shown: Diagnosis
    agreed_at: float
    """When a look last bore it out."""
    pending: _Summary | None = None
    """What the last look said instead."""


def debounce(
    debounced: DebouncedStatus | None, latest: Diagnosis, now: float, longest_hold: float
) -> DebouncedStatus:
    if debounced is None:
        return DebouncedStatus(latest, now)
    old, new = _summary(debounced.shown), _summary(latest)
    known, problems = debounced.shown.problems, latest.problems
    first_word = Code.UNDECIDED in known and not problems
    new_fault = any(code.kind is Kind.GPU for code in problems - known)
    if new == old or first_word or new_fault or now - debounced.agreed_at > longest_hold:
        return DebouncedStatus(latest, now)
    # A restart that is still proving itself has cleared nothing yet.
    excused = bool(known) and latest.node.starting and latest.node.unavailable
    if Code.UNDECIDED in problems or excused:
        return DebouncedStatus(debounced.shown, debounced.agreed_at)
    return (
        DebouncedStatus(latest, now)
        if new == debounced.pending
        else DebouncedStatus(debounced.shown, debounced.agreed_at, new)
    )


def _summary(diagnosis: Diagnosis) -> _Summary:
    unavailable = diagnosis.node.unavailable
    return unavailable and unavailable.state, diagnosis.problems
