"""Decides which faults get a mark, within the budget, and which marks are removed."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from gpuvigil.core.health.fault_tracking import TrackedFault, TrackedFaults
from gpuvigil.core.health.fixes import is_harmless_by
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.ledger import WEEK, Ledger, Quarantine, with_closed, with_closed_ids
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.remediation.quarantine_budget import QuarantineBudget

NO_ID = "drain"
"""The fault id for a mark that has no room for the real id.

It stays closed only while that mark exists.
"""

_RECURRING_AT = 3
_UNTRUSTED = Refusal(
    SkipReason.UNCONFIRMED,
    "the report is not trusted: it must come from an agent pod in --namespace, come over "
    "verified TLS, or be signed with --key-file",
)


class QuarantineConfig(Struct, frozen=True):
    hold: float = 300.0
    enabled: bool = field(name="quarantine", default=False)
    quarantine_command: str | None = None
    release_command: str | None = None


class QuarantineRules(Struct, frozen=True):
    """What the settings and the policy say now."""

    hold: float
    budget: QuarantineBudget
    xids: XidPolicy
    not_failed: Collection[str] = ()
    """The checks that the policy does not treat as `failed`."""


class IsolationState(Struct, frozen=True):
    """The nodes and our marks, as the platform shows them now."""

    machines: Mapping[str, str]
    """Every node that exists."""
    blockers: Mapping[str, Refusal] = {}
    """The nodes where no mark may be placed or removed now, and why."""
    marked: Mapping[str, tuple[Fault, ...]] = {}
    """The nodes that carry marks of ours, and the faults that those marks name."""
    in_the_way: Collection[str] = ()
    """Paused nodes where our marks could block the maintenance. They are still reconciled."""
    names_one_fault: bool = False
    """A node has one mark for all of its faults, and it names only the most severe."""
    overwritten: Collection[str] = ()
    """Nodes that are out of service with the scheduler's own reason, which replaces any mark."""
    own: Container[str] | None = None
    """The nodes of this fleet, if it is only a part of the platform."""
    others: Collection[str] = ()
    """The marked nodes of other fleets."""

    @property
    def held(self) -> dict[str, tuple[Fault, ...]]:
        """The existing nodes that have a mark for a fault."""
        return {name: it for name, it in self.marked.items() if it and name in self.machines}

    def only(self, own: Container[str]) -> "IsolationState":
        """Leave the marks of other nodes to the watch that has those nodes."""
        others = {it for it in self.marked if it in self.machines and it not in own}
        marked = {name: it for name, it in self.marked.items() if name not in others}
        return replace(self, marked=marked, own=own, others=others)

    def may_hold(self, name: str) -> bool:
        """A node that has moved to another fleet leaves our quarantine when its mark goes."""
        return self.own is None or name in self.own or name in self.others


class MarkChange(Struct, frozen=True):
    action: str
    """Such as taint, cordon or drain. With the prefix "un", their removal."""
    mark: str
    detail: str
    fault: Fault | None

    @property
    def is_removal(self) -> bool:
        return self.action.startswith("un")


class QuarantinePlan(Struct, frozen=True):
    ledger: Ledger
    refusals: Mapping[str, Refusal]


def plan_quarantine(
    ledger: Ledger,
    tracked_faults: Mapping[str, TrackedFaults],
    isolation: IsolationState,
    rules: QuarantineRules,
    now: float,
) -> QuarantinePlan:
    """Return the new ledger, which the marks must then match."""
    ledger = before = _with_takeovers(_without_departed(ledger, isolation), isolation)
    present = {
        name: it.values() for name, it in tracked_faults.items() if name in isolation.machines
    }
    kept_out = {name for name, it in ledger.current_remediations().items() if it.keeps_out}
    for name, of_node in present.items():
        for tracked in of_node:
            if tracked.acknowledged or (
                name not in isolation.blockers
                and name not in kept_out
                and _is_due(ledger, name, tracked, rules.hold)
            ):
                ledger = with_closed(ledger, name, [tracked.fault])
    ledger = with_marks_closed(before, ledger, isolation)

    # A node uses the budget until its mark is removed, which is after the ledger closes it.
    counted = {*ledger.quarantines, *isolation.held}.difference(isolation.others)
    refusals = {}
    for name, tracked in sorted(_standing(ledger, present), key=lambda each: each[1].received_at):
        blocker = isolation.blockers.get(name)
        if not tracked.trusted:
            refusals[name] = _UNTRUSTED
        elif blocker and blocker.why is not SkipReason.PAUSED:
            refusals[name] = blocker
        elif tracked.fault.what in rules.not_failed:
            refusals[name] = _lowered(tracked.fault)
        elif is_harmless_by(rules.xids, tracked.fault):
            held = {fault.device_key for fault in ledger.held(name)}
            refusals[name] = _harmless(tracked.fault, tracked.fault.device_key in held)
        elif full := rules.budget.refusal(name, counted):
            refusals[name] = full
        else:
            ledger = _with_fault(ledger, name, isolation.machines[name], tracked.fault, now)
            counted |= {name}.difference(isolation.others)
    # A fault in a driver upgrade is recorded at once, and marked when the upgrade is over.
    waiting = {name: it for name, it in isolation.blockers.items() if name in ledger.quarantines}
    return QuarantinePlan(ledger, refusals | waiting)


def with_orphan_marks(ledger: Ledger, isolation: IsolationState, now: float) -> Ledger:
    """Add faults to the ledger for marks of ours that it does not know.

    The ledger may have been lost or restored from a backup. That does not show that a GPU has
    recovered.
    """
    quarantines = dict(ledger.quarantines)
    for name, marked in isolation.held.items():
        held = quarantines.get(name)
        if not held or held.machine != isolation.machines[name]:
            held = Quarantine(isolation.machines[name], now, ())
        known = {*ledger.closed.get(name, ()), *(fault.id for fault in held.faults)}
        by_device = {fault.device_key: fault for fault in held.faults}
        for fault in marked:
            if fault.id not in known and _may_be_later(fault, by_device.get(fault.device_key)):
                held = quarantines[name] = _holding(held, fault)
    return replace(ledger, quarantines=quarantines)


def to_mark(
    name: str,
    ledger: Ledger,
    tracked_faults: TrackedFaults,
    isolation: IsolationState,
    is_kept_out: bool = False,
) -> tuple[Fault, ...]:
    """Return the faults to mark.

    A fault that may have ended keeps its mark, but gets no new one unless a remediation keeps its
    node out of service.
    """
    held = ledger.quarantines.get(name)
    marked = {it.device_key for it in isolation.marked.get(name, ()) if name in isolation.machines}
    if not held or is_kept_out or (marked and isolation.names_one_fault):
        return ledger.held(name)
    current = {
        device_key for device_key, tracked in tracked_faults.items() if not tracked.may_be_recovered
    }
    return tuple(
        it for it in held.faults if it.device_key in marked | current or held.is_recurring(it)
    )


def to_restore(ledger: Ledger, isolation: IsolationState) -> list[str]:
    """Return the nodes on which the scheduler, and not a person, has overwritten our mark."""
    held = {name: it for name, it in ledger.quarantines.items() if name in isolation.overwritten}
    return [
        name
        for name, it in held.items()
        if it.machine == isolation.machines[name] and not it.is_taken_over
    ]


def with_marks_closed(before: Ledger, after: Ledger, isolation: IsolationState) -> Ledger:
    """Close the fault that a mark names with the ledger's later fault on the same GPU."""
    for name, marked in isolation.held.items():
        ended = {it.device_key for it in before.held(name)} - {
            it.device_key for it in after.held(name)
        }
        after = with_closed_ids(after, name, (it.id for it in marked if it.device_key in ended))
    return after


def _harmless(fault: Fault, is_held: bool) -> Refusal:
    """Only a person ends an active fault, so a new policy removes no mark."""
    detail = f"the policy lists XID {fault.xid} as harmless"
    if is_held:
        detail += ", but the mark is older than that; `gpuvigil release` removes it"
    return Refusal(SkipReason.POLICY, detail)


def _lowered(fault: Fault) -> Refusal:
    return Refusal(
        SkipReason.POLICY,
        f"the policy does not treat {fault.what} as failed, but the mark is older than that; "
        "`gpuvigil release` removes it",
    )


def _may_be_later(marked: Fault, held: Fault | None) -> bool:
    if held is None:
        return True
    # A drain reason has no time.
    if marked.time:
        return marked.time > held.time
    return marked.boot not in ("", held.boot) or marked.load not in ("", held.load)


def _without_departed(ledger: Ledger, isolation: IsolationState) -> Ledger:
    """Drop nodes that are gone. Close no fault, so that a node that returns is marked again."""
    here = isolation.machines
    return replace(
        ledger,
        quarantines={
            name: it
            for name, it in ledger.quarantines.items()
            if here.get(name) == it.machine and isolation.may_hold(name)
        },
        closed={
            name: tuple(it for it in ids if it != NO_ID or name in isolation.marked)
            for name, ids in ledger.closed.items()
            if name in here
        },
        reset={name: ids for name, ids in ledger.reset.items() if name in here},
    )


def _with_takeovers(ledger: Ledger, isolation: IsolationState) -> Ledger:
    def is_taken_over(name: str, held: Quarantine) -> bool:
        blocker = isolation.blockers.get(name)
        is_theirs = blocker is not None and blocker.why is SkipReason.MANAGED
        return held.is_taken_over if name in isolation.overwritten else is_theirs

    quarantines = {
        name: replace(held, is_taken_over=is_taken_over(name, held))
        for name, held in ledger.quarantines.items()
    }
    return replace(ledger, quarantines=quarantines)


def _is_due(ledger: Ledger, name: str, tracked: TrackedFault, hold: float) -> bool:
    held = ledger.quarantines.get(name)
    if not held or not held.holds(tracked.fault.device_key):
        return False
    return (
        tracked.trusted and tracked.hold_has_passed(hold) and not held.is_recurring(tracked.fault)
    )


def _standing(
    ledger: Ledger, tracked_faults: Mapping[str, Iterable[TrackedFault]]
) -> Iterator[tuple[str, TrackedFault]]:
    for name, of_node in tracked_faults.items():
        for tracked in of_node:
            if not tracked.healthy_until and tracked.fault.id not in ledger.closed.get(name, ()):
                yield name, tracked


def _with_fault(ledger: Ledger, name: str, machine: str, fault: Fault, now: float) -> Ledger:
    held = ledger.quarantines.get(name) or Quarantine(machine, now, ())
    if fault in held.faults:
        return ledger
    quarantine_times = ledger.quarantine_times
    if fault.gpu and not held.holds(fault.device_key):
        times = (*(it for it in quarantine_times.get(fault.gpu, ()) if it > now - WEEK), now)
        quarantine_times = quarantine_times | {fault.gpu: times[-_RECURRING_AT:]}
        if len(times) >= _RECURRING_AT:
            held = replace(held, recurring=(*held.recurring, fault.gpu))
    quarantines = ledger.quarantines | {name: _holding(held, fault)}
    return replace(ledger, quarantines=quarantines, quarantine_times=quarantine_times)


def _holding(held: Quarantine, fault: Fault) -> Quarantine:
    others = (it for it in held.faults if it.device_key != fault.device_key)
    return replace(held, faults=tuple(sorted((*others, fault), key=lambda it: it.device_key)))
