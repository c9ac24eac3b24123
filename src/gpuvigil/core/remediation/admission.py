"""Decides which quarantined nodes get a remediation, and which of those may begin now."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import DAY, WEEK, Ledger
from gpuvigil.core.model.policy import Policy, Pool
from gpuvigil.core.model.remediation import Remediation, Step, Wait
from gpuvigil.core.remediation.machine import PASSED, Machine
from gpuvigil.core.remediation.observation import NodeObservation
from gpuvigil.core.remediation.quarantine_budget import Share
from gpuvigil.core.text import counted

_OUTAGE_NODES, _OUTAGE_TIME = 3, 600.0
# A `gpuvigil remediate` that still runs ends its own remediation.
_SLACK = 60.0
_REPLACED = "replaced"


class Fleet(Struct, frozen=True):
    policy: Policy
    shares: Sequence[Share]
    seen: Mapping[str, NodeObservation]
    """The quarantined nodes."""
    failed_at: Mapping[str, float]
    """When each node with a fault failed, also those that the quarantine has no room for."""
    obstacles: Mapping[str, Wait | None]
    """What the platform has just said about some of the nodes."""
    names: Collection[str]
    """All of its nodes."""


class Admission(Struct, frozen=True):
    ledger: Ledger
    to_ask: Sequence[str]
    """These nodes would begin, if the platform has no obstacle."""


def remediation_shares(policy: Policy, nodes: Collection[Node]) -> list[Share]:
    limit, members = policy.remediation.at_a_time, defaultdict[Pool | None, set[str]](set)
    for node in nodes:
        members[policy.pool_of(node)].add(node.name)
    shares = [Share(None, limit.of(len(nodes)))] if limit else []
    for pool, names in members.items():
        if (own := pool and pool.remediate) or not limit:
            most = own.of(len(names)) if own else 1
            shares.append(Share(pool.name if pool else "", most, frozenset(names)))
    return shares


def new_remediation(node: str, seen: NodeObservation, ledger: Ledger, now: float) -> Remediation:
    faults = seen.faults or ledger.held(node)
    return Remediation(
        f"{int(now * 1000):x}{crc32(node.encode()):08x}",
        node,
        faults[0].what,
        faults[0].gpu,
        tuple(it.id for it in faults),
        min(it.time for it in faults),
        # Two processes can differ a little about the ledger's clock.
        max(now, ledger.quarantines[node].since),
        Step.WAITING,
        now,
        now + WEEK,
    )


def with_ended(ledger: Ledger, machine: Machine, is_on: bool) -> Ledger:
    """End the remediations that nothing runs. `is_on` says that this watch has --remediate."""
    current = ledger.current_remediations()

    def ended(it: Remediation) -> Remediation:
        is_attended = it.is_running and is_on and not it.by_person
        if it.step is Step.DONE or is_attended:
            return it
        if current.get(it.node) is not it:
            return superseded(it, ledger, machine)
        if it.step is not Step.NEEDS_PERSON and not (is_on or it.by_person):
            return machine.enter(it, Step.NEEDS_PERSON, "off", "the watch runs without --remediate")
        if it.is_running and machine.now > it.deadline + _SLACK:
            why = f"`gpuvigil remediate` was stopped while {it.step}"
            return machine.enter(it, Step.NEEDS_PERSON, "deadline", why)
        return it

    # One that has not begun is made again when the switch is on.
    kept = (it for it in ledger.remediations if is_on or it.step is not Step.WAITING)
    return replace(ledger, remediations=tuple(map(ended, kept)))


def superseded(it: Remediation, ledger: Ledger, machine: Machine) -> Remediation:
    """End a remediation that is no longer the current one of a quarantined node."""
    if it.node in ledger.current_remediations():
        return machine.enter(it, Step.DONE, _REPLACED, "a later remediation has replaced this one")
    return machine.enter(it, Step.DONE, detail="the node is no longer in quarantine")


def admit(ledger: Ledger, fleet: Fleet, machine: Machine) -> Admission:
    remediations, to_ask = [*ledger.remediations, *_new(ledger, fleet, machine.now)], []
    running = {it.node for it in remediations if it.is_running}
    begun = [it for it in remediations if it.began and it.began > machine.now - WEEK]
    tries = Counter(it.node for it in begun)
    for at, it in enumerate(remediations):
        if it.step is not Step.WAITING or not (seen := fleet.seen.get(it.node)):
            continue
        if why := seen.forbidden or seen.incurable or _tried_enough(tries[it.node], fleet.policy):
            remediations[at] = machine.enter(it, Step.NEEDS_PERSON, "fault", why)
            continue
        wait = (
            seen.blocker
            or (None if seen.faults else Wait("recovery", "it may have recovered by itself"))
            or _outside_windows(fleet.policy, machine.now)
            or _over_budget(it.node, running, begun, fleet, machine.now)
            or _in_an_outage(it, remediations, fleet)
            or fleet.obstacles.get(it.node)
        )
        if wait:
            it = replace(it, wait=wait)
            remediations[at] = machine.expire(it) if machine.now > it.deadline else it
            continue
        remediations[at] = machine.begin(it, seen)
        running.add(it.node)
        begun.append(remediations[at])
        to_ask += [] if it.node in fleet.obstacles else [it.node]
    return Admission(replace(ledger, remediations=tuple(remediations)), to_ask)


def _new(ledger: Ledger, fleet: Fleet, now: float) -> Iterator[Remediation]:
    current = ledger.current_remediations()
    for node in sorted(fleet.seen.keys() & ledger.quarantines.keys()):
        seen, last = fleet.seen[node], current.get(node)
        # A node can fail again between its test and the end of its hold.
        is_due = not last or (last.step is Step.DONE and _has_new_faults(seen, last))
        if is_due and seen.faults:
            yield new_remediation(node, seen, ledger, now)


def _has_new_faults(seen: NodeObservation, last: Remediation) -> bool:
    return any(it.check or it.id not in last.faults for it in seen.faults)


def _tried_enough(tries: int, policy: Policy) -> str:
    most = policy.remediation.per_node_per_week
    return f"it has had {counted(tries, 'remediation')} within a week" if tries >= most else ""


def _outside_windows(policy: Policy, now: float) -> Wait | None:
    windows, zone = policy.remediation.windows, policy.remediation.time_zone
    if not windows or any(it.has(datetime.fromtimestamp(now, zone)) for it in windows):
        return None
    return Wait("window", f"the policy allows only {', '.join(it.text for it in windows)} ({zone})")


def _over_budget(
    node: str, running: set[str], begun: Sequence[Remediation], fleet: Fleet, now: float
) -> Wait | None:
    for share in fleet.shares:
        if (share.pool is None or node in share.members) and share.used(running) >= share.most:
            where = f" of the pool {share.pool}" if share.pool else ""
            return Wait(
                "budget", f"only {counted(share.most, 'node')}{where} may be remediated at a time"
            )
    most = fleet.policy.remediation.per_day
    if sum((it.began or 0) > now - DAY for it in begun) >= most:
        return Wait("daily-budget", f"only {counted(most, 'remediation')} may begin within a day")
    return None


def _in_an_outage(it: Remediation, all_of: Sequence[Remediation], fleet: Fleet) -> Wait | None:
    """If many nodes fail at once, the cause may be one that no reboot mends."""

    def is_near(time: float) -> bool:
        return abs(time - it.failed_at) <= _OUTAGE_TIME

    group = [each for each in all_of if is_near(each.failed_at)]
    nodes = {each.node for each in group}
    nodes |= {node for node, time in fleet.failed_at.items() if is_near(time)}
    if len(nodes) < _OUTAGE_NODES:
        return None
    ended = [each for each in group if each.began and not each.is_running]
    ended = [each for each in ended if each.wait.what != _REPLACED]
    telling = (each for each in ended if each.step is Step.DONE or each.is_untested)
    last = max(telling, key=lambda each: each.since, default=None)
    is_lost = last and last.wait.what != PASSED and last.node not in fleet.names
    if last and (last.step is Step.NEEDS_PERSON or is_lost):
        return Wait(
            "outage",
            f"many nodes failed at once, and the remediation of {last.node} did not help. "
            "To go on, release that node, or run `gpuvigil remediate` for another",
        )
    first = next((each for each in group if each.is_running), None)
    if first and not last:
        return Wait("outage", f"many nodes failed at once, so {first.node} goes first")
    return None
