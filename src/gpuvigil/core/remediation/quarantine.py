"""Which faults get a mark, within the budget, and which marks are lifted."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.health.fault_tracking import Case, Cases
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.ledger import WEEK, Ledger, Quarantine, with_closed, with_closed_ids
from gpuvigil.core.model.restart_targets import Refusal, Why
from gpuvigil.core.text import counted

NO_ID = "drain"
"""For the fault of a mark that has no room for its id. It is closed only while that mark lasts."""

_STRIKES = 3
_UNTRUSTED = Refusal(
    Why.NO_WITNESS,
    "we act only on an agent pod in --namespace, or on a report over verified TLS or signed with "
    "--key-file",
)


class Terms(Struct, frozen=True):
    hold: float = 300.0
    percent: float = 10.0


class Survey(Struct, frozen=True):
    """The platform's side of things."""

    machines: Mapping[str, str]
    """Every node that exists."""
    vetoes: Mapping[str, Refusal] = {}
    """Where no mark may be placed or lifted just now."""
    marked: Mapping[str, tuple[Fault, ...]] = {}
    """The nodes that carry marks of ours, and the faults that those marks name."""
    in_the_way: Collection[str] = ()
    """Paused nodes whose marks could hold the maintenance up, and so are looked at all the same."""
    names_one_fault: bool = False
    """A node has one mark for all of its faults, and that names only the gravest."""
    overwritten: Collection[str] = ()
    """Nodes that are out of service under the scheduler's own words, which replace any mark's."""

    @property
    def held(self) -> dict[str, tuple[Fault, ...]]:
        """The nodes that exist and whose marks stand for a fault."""
        return {name: it for name, it in self.marked.items() if it and name in self.machines}


class Change(Struct, frozen=True):
    action: str
    """Such as taint, cordon or drain, and with "un" before it, their undoing."""
    mark: str
    detail: str
    fault: Fault | None

    @property
    def is_lift(self) -> bool:
        return self.action.startswith("un")


class Ruling(Struct, frozen=True):
    ledger: Ledger
    refusals: Mapping[str, Refusal]


def rule(
    ledger: Ledger, cases: Mapping[str, Cases], survey: Survey, nodes: int, terms: Terms, now: float
) -> Ruling:
    """`nodes` is the size of the fleet. Marks are then made to match the ledger."""
    ledger = before = _with_takeovers(_without_departed(ledger, survey), survey)
    present = {name: it.values() for name, it in cases.items() if name in survey.machines}
    for name, its_cases in present.items():
        for case in its_cases:
            if case.waived or (name not in survey.vetoes and _is_due(ledger, name, case, terms)):
                ledger = with_closed(ledger, name, [case.fault])
    ledger = with_marks_closed(before, ledger, survey)

    most = max(1, math.floor(nodes * terms.percent / 100))
    full = Refusal(Why.QUARANTINE_BUDGET, f"only {counted(most, 'node')} may be held at a time")
    # A place is free once its mark is gone, which is later than the ledger lets go of it.
    marked = survey.held
    refusals = {}
    for name, case in sorted(_standing(ledger, present), key=lambda each: each[1].heard_at):
        veto = survey.vetoes.get(name)
        if not case.trusted:
            refusals[name] = _UNTRUSTED
        elif veto and veto.why is not Why.PAUSED:
            refusals[name] = veto
        elif name not in (held := {*ledger.quarantines, *marked}) and len(held) >= most:
            refusals[name] = full
        else:
            ledger = _with_fault(ledger, name, survey.machines[name], case.fault, now)
    # A fault in a driver upgrade is recorded at once, and marked when the upgrade is over.
    waiting = {name: it for name, it in survey.vetoes.items() if name in ledger.quarantines}
    return Ruling(ledger, refusals | waiting)


def with_strays(ledger: Ledger, survey: Survey, now: float) -> Ledger:
    """Our marks for faults that the ledger neither holds nor has closed. It may have been lost, or
    replaced by an older copy, and that is no proof of anything."""
    quarantines = dict(ledger.quarantines)
    for name, marked in survey.held.items():
        held = quarantines.get(name)
        if not held or held.machine != survey.machines[name]:
            held = Quarantine(survey.machines[name], now, ())
        known = {*ledger.closed.get(name, ()), *(fault.id for fault in held.faults)}
        by_place = {fault.place: fault for fault in held.faults}
        for fault in marked:
            if fault.id not in known and _may_be_later(fault, by_place.get(fault.place)):
                held = quarantines[name] = _holding(held, fault)
    return replace(ledger, quarantines=quarantines)


def to_mark(name: str, ledger: Ledger, cases: Cases, survey: Survey) -> tuple[Fault, ...]:
    """What the ledger holds. A fault that may be over keeps its mark, but gets no new one."""
    held, marked = ledger.quarantines.get(name), {it.place for it in survey.held.get(name, ())}
    if not held or (marked and survey.names_one_fault):
        return ledger.held(name)
    current = {place for place, case in cases.items() if not case.may_be_over}
    return tuple(it for it in held.faults if it.place in marked | current or held.is_chronic(it))


def to_restore(ledger: Ledger, survey: Survey) -> list[str]:
    """The nodes on which the scheduler has overwritten our mark, and not someone else's."""
    held = {name: it for name, it in ledger.quarantines.items() if name in survey.overwritten}
    return [
        name
        for name, it in held.items()
        if it.machine == survey.machines[name] and not it.is_taken_over
    ]


def with_marks_closed(before: Ledger, after: Ledger, survey: Survey) -> Ledger:
    """A mark may name an earlier fault of its GPU than the ledger does. Both end together."""
    for name, marked in survey.held.items():
        ended = {it.place for it in before.held(name)} - {it.place for it in after.held(name)}
        after = with_closed_ids(after, name, (it.id for it in marked if it.place in ended))
    return after


def _may_be_later(marked: Fault, held: Fault | None) -> bool:
    if held is None:
        return True
    # A drain reason has no time.
    if marked.time:
        return marked.time > held.time
    return marked.boot not in ("", held.boot) or marked.load not in ("", held.load)


def _without_departed(ledger: Ledger, survey: Survey) -> Ledger:
    """A node that comes back with its fault is marked anew, so nothing is closed for it."""
    here = survey.machines
    return replace(
        ledger,
        quarantines={
            name: it for name, it in ledger.quarantines.items() if here.get(name) == it.machine
        },
        closed={
            name: tuple(it for it in ids if it != NO_ID or name in survey.marked)
            for name, ids in ledger.closed.items()
            if name in here
        },
    )


def _with_takeovers(ledger: Ledger, survey: Survey) -> Ledger:
    def is_taken_over(name: str, held: Quarantine) -> bool:
        veto = survey.vetoes.get(name)
        is_theirs = veto is not None and veto.why is Why.MANAGED
        return held.is_taken_over if name in survey.overwritten else is_theirs

    quarantines = {
        name: replace(held, is_taken_over=is_taken_over(name, held))
        for name, held in ledger.quarantines.items()
    }
    return replace(ledger, quarantines=quarantines)


def _is_due(ledger: Ledger, name: str, case: Case, terms: Terms) -> bool:
    held = ledger.quarantines.get(name)
    if not held or not held.holds(case.fault.place):
        return False
    return case.trusted and case.is_over(terms.hold) and not held.is_chronic(case.fault)


def _standing(ledger: Ledger, cases: Mapping[str, Iterable[Case]]) -> Iterator[tuple[str, Case]]:
    for name, its_cases in cases.items():
        for case in its_cases:
            if not case.sound_until and case.fault.id not in ledger.closed.get(name, ()):
                yield name, case


def _with_fault(ledger: Ledger, name: str, machine: str, fault: Fault, now: float) -> Ledger:
    held = ledger.quarantines.get(name) or Quarantine(machine, now, ())
    if fault in held.faults:
        return ledger
    strikes = ledger.strikes
    if fault.gpu and not held.holds(fault.place):
        times = (*(it for it in strikes.get(fault.gpu, ()) if it > now - WEEK), now)
        strikes = strikes | {fault.gpu: times[-_STRIKES:]}
        if len(times) >= _STRIKES:
            held = replace(held, chronic=(*held.chronic, fault.gpu))
    quarantines = ledger.quarantines | {name: _holding(held, fault)}
    return replace(ledger, quarantines=quarantines, strikes=strikes)


def _holding(held: Quarantine, fault: Fault) -> Quarantine:
    others = (it for it in held.faults if it.place != fault.place)
    return replace(held, faults=tuple(sorted((*others, fault), key=lambda it: it.place)))
