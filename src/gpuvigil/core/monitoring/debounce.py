"""What a watch shows of a node. It changes only on repeated evidence, so it does not flap."""

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.monitoring.diagnosis import Diagnosis

_Gist = tuple[object, frozenset[Code]]


class Steady(Struct, frozen=True):
    shown: Diagnosis
    agreed_at: float
    """When a look last bore it out."""
    rival: _Gist | None = None
    """What the last look said instead."""


def steadied(steady: Steady | None, latest: Diagnosis, now: float, longest_hold: float) -> Steady:
    if steady is None:
        return Steady(latest, now)
    old, new = _gist(steady.shown), _gist(latest)
    known, problems = steady.shown.problems, latest.problems
    first_word = Code.UNDECIDED in known and not problems
    new_fault = any(code.kind is Kind.GPU for code in problems - known)
    if new == old or first_word or new_fault or now - steady.agreed_at > longest_hold:
        return Steady(latest, now)
    # A restart that is still proving itself has cleared nothing yet.
    excused = bool(known) and latest.node.starting and latest.node.absence
    if Code.UNDECIDED in problems or excused:
        return Steady(steady.shown, steady.agreed_at)
    return (
        Steady(latest, now) if new == steady.rival else Steady(steady.shown, steady.agreed_at, new)
    )


def _gist(diagnosis: Diagnosis) -> _Gist:
    absence = diagnosis.node.absence
    return absence and absence.state, diagnosis.problems
