"""The ledger: each node's GPU count, repairs, quarantines and remediations, kept across restarts.

These types are a stored format. A change needs a new VERSION and a migration, unless it adds a
field that an older release can drop without harm.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from gpuvigil.core.health.page_faults import closing_ids
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.check_report import result_id_of
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.remediation import Remediation
from gpuvigil.core.model.restart_targets import Component

VERSION = 3
HOUR = 3600.0
DAY = 24 * HOUR
WEEK = 7 * DAY

MOST_NODES = 20_000
SPLIT_THE_FLEET = "Give each pool a watch of its own, with `--selector` and `--fleet`."

_MOST_KNOWN_ISSUES = 100
_MOST_CLOSED = 48
_MOST_ACCEPTED = 32


class Actor(StrEnum):
    WATCH = "watch"
    PERSON = "person"


class Outcome(StrEnum):
    REPAIRED = "cured"
    FAILED = "failed"
    STOPPED = "stopped"
    """A safety rule stopped the attempt, so it does not show whether restarts help."""


class Attempt(
    Struct, frozen=True, omit_defaults=True, rename={"hostengine_answers": "engine_answers"}
):
    """One repair attempt. Times are Unix timestamps from the ledger's clock."""

    node: str
    by: Actor
    code: str
    finding: str
    started: float
    steps: tuple[Component, ...]
    step_since: float
    step: int = 0
    issued: bool = False
    """Whether the restart of the current step was requested."""
    hostengine_answers: bool = False
    in_outage: bool = False
    outcome: Outcome | None = None
    result: str = ""
    ended: float | None = None
    evidence: bytes = b""
    """Compressed by `storage.ledger_json`."""
    recovered: bool = False
    """It failed, but the node has been healthy since. So it does not affect a later repair."""
    release: float | None = None
    """The node's time in `released` at the start, or 0. None if an older release started it."""

    @property
    def failure_stands(self) -> bool:
        return self.outcome is Outcome.FAILED and not self.recovered

    @property
    def position(self) -> tuple[object, ...]:
        return self.node, self.started, self.step, self.issued, self.outcome


class Count(Struct, frozen=True, array_like=True):
    machine: str
    gpus: int


class KnownIssues(Struct, frozen=True, rename={"suspected_dead": "doubted"}):
    """Known GPU problems, saved so that they are not lost when the exporter stops or restarts."""

    machine: str
    version: str
    failed_memory: tuple[str, ...] = ()
    lost_fields: dict[str, tuple[str, ...]] = {}
    suspected_dead: bool = False
    """One of its GPUs may be dead."""


class Quarantine(Struct, frozen=True, omit_defaults=True, rename={"recurring": "chronic"}):
    """The faults for which a node is marked. It is saved before any mark is placed."""

    machine: str
    since: float
    faults: tuple[Fault, ...]
    recurring: tuple[str, ...] = ()
    """GPUs with three faults in a week. Only `release` returns them to service."""
    is_taken_over: bool = False
    """Someone has replaced our mark with their own."""

    def holds(self, device_key: str) -> bool:
        return any(fault.device_key == device_key for fault in self.faults)

    def is_recurring(self, fault: Fault) -> bool:
        return fault.gpu in self.recurring


class Ledger(Struct, frozen=True, rename={"known_issues": "scars", "quarantine_times": "strikes"}):
    version: int = VERSION
    counts: dict[str, Count] = {}
    known_issues: dict[str, KnownIssues] = {}
    released: dict[str, float] = {}
    """When `release` was last run for each node."""
    attempts: tuple[Attempt, ...] = ()
    """Oldest first."""
    quarantines: dict[str, Quarantine] = {}
    closed: dict[str, tuple[str, ...]] = {}
    """The ids of each node's latest closed faults and unknowns. Its agent may still report them."""
    quarantine_times: dict[str, tuple[float, ...]] = {}
    """When each GPU was quarantined in the last week, by UUID."""
    intervals: dict[str, int] | UnsetType = UNSET
    """The measured collect interval of each exporter that is slower than its setting."""
    accepted: dict[str, tuple[str, ...]] = {}
    """The ids of the check results that a `release` has accepted, until their checks pass."""
    remediations: tuple[Remediation, ...] = ()
    """Oldest first."""
    reset: dict[str, tuple[str, ...]] = {}
    """The ids of each node's faults whose GPU we have reset. Its agent cannot see a reset."""
    counts_stored: str | UnsetType = UNSET
    """Only in a stored ledger: most of its counts are in a document with this checksum."""

    def current_remediations(self) -> dict[str, Remediation]:
        """Return the latest one of each node that is still in the quarantine that it is about."""
        return {
            it.node: it
            for it in self.remediations
            if (held := self.quarantines.get(it.node)) and held.since <= it.created
        }

    def held(self, node: str) -> tuple[Fault, ...]:
        return self.quarantines[node].faults if node in self.quarantines else ()

    @property
    def open_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome is None]

    def attempts_on(self, node: str, now: float, within: float = DAY) -> list[Attempt]:
        """Return the node's recent attempts that no `release` has cleared."""
        own = (it for it in self.attempts if it.node == node and it.started > now - within)
        return [it for it in own if not self.is_released(it)]

    def is_released(self, attempt: Attempt) -> bool:
        """Return whether a `release` came after the attempt, even if their clocks differed."""
        if (stamp := self.released.get(attempt.node)) is None:
            return False
        return attempt.started <= stamp if attempt.release is None else attempt.release != stamp


def too_many_nodes(nodes: int) -> str:
    """Return why one watch cannot have that many nodes, or ""."""
    text = f"the fleet has {nodes:,} GPU nodes, and one watch's ledger holds {MOST_NODES:,}"
    return text if nodes > MOST_NODES else ""


def with_attempt(ledger: Ledger, before: Attempt, after: Attempt) -> Ledger | None:
    """Update an attempt. Return None if another process has already changed it."""
    if all(it.position != before.position for it in ledger.attempts):
        return None
    attempts = (after if it.position == before.position else it for it in ledger.attempts)
    return replace(ledger, attempts=tuple(attempts))


def with_recoveries(ledger: Ledger, is_healthy: Callable[[str], bool]) -> Ledger:
    attempts = (
        replace(it, recovered=True) if it.failure_stands and is_healthy(it.node) else it
        for it in ledger.attempts
    )
    return replace(ledger, attempts=tuple(attempts))


def with_release(ledger: Ledger, nodes: Iterable[str], now: float) -> Ledger:
    released = dict.fromkeys(nodes, now)
    counts = {name: count for name, count in ledger.counts.items() if name not in released}
    known_issues = {name: it for name, it in ledger.known_issues.items() if name not in released}
    for node in released:
        ledger = with_acknowledged(ledger, node, ledger.held(node))
    return replace(
        ledger, counts=counts, known_issues=known_issues, released=ledger.released | released
    )


def with_acknowledged(ledger: Ledger, node: str, faults: Sequence[Fault]) -> Ledger:
    """Close these faults for a `release`, and forget earlier quarantines of their GPUs."""
    gpus = {fault.gpu for fault in faults}
    quarantine_times = {
        gpu: times for gpu, times in ledger.quarantine_times.items() if gpu not in gpus
    }
    if not faults:
        return ledger
    ledger = with_results(ledger, node, (result_id_of(it.id) for it in faults if it.check))
    return with_closed(replace(ledger, quarantine_times=quarantine_times), node, faults)


def with_results(ledger: Ledger, node: str, ids: Iterable[str]) -> Ledger:
    """Accept these results of the node's checks."""
    return with_accepted_results(
        ledger, {node: tuple(sorted({*ledger.accepted.get(node, ()), *ids}))}
    )


def with_accepted_results(ledger: Ledger, ids: Mapping[str, tuple[str, ...]]) -> Ledger:
    """Replace the accepted results of these nodes."""
    return replace(
        ledger, accepted={name: it for name, it in {**ledger.accepted, **ids}.items() if it}
    )


def with_closed(ledger: Ledger, node: str, faults: Sequence[Fault]) -> Ledger:
    device_keys, quarantines = {fault.device_key for fault in faults}, dict(ledger.quarantines)
    ended = [*faults, *(it for it in ledger.held(node) if it.device_key in device_keys)]
    if left := tuple(it for it in ledger.held(node) if it.device_key not in device_keys):
        recurring = tuple(it.gpu for it in left if quarantines[node].is_recurring(it))
        quarantines[node] = replace(quarantines[node], faults=left, recurring=recurring)
    else:
        quarantines.pop(node, None)
    ids = (it for fault in ended for it in closing_ids(fault))
    return with_closed_ids(replace(ledger, quarantines=quarantines), node, ids)


def with_closed_ids(ledger: Ledger, node: str, ids: Iterable[str]) -> Ledger:
    closed = tuple(dict.fromkeys((*ledger.closed.get(node, ()), *ids)))[-_MOST_CLOSED:]
    if closed == ledger.closed.get(node, ()):
        return ledger
    # The node with the latest fault is last.
    others = {name: it for name, it in ledger.closed.items() if name != node}
    return replace(ledger, closed=others | {node: closed})


def with_accepted(ledger: Ledger, unknowns: Mapping[str, Sequence[str]]) -> Ledger:
    """Close the unknowns that a `release` has acknowledged. `unknowns` has their ids by node."""
    for node, ids in unknowns.items():
        ledger = with_closed_ids(ledger, node, ids[-_MOST_ACCEPTED:])
    return ledger


def with_knowledge(
    ledger: Ledger,
    seen: Mapping[str, Count],
    known_issues: Mapping[str, KnownIssues | None],
    all_nodes: Container[str] | None,
    is_a_list: bool,
) -> Ledger:
    """Store GPU counts and known issues. `all_nodes` is given if it has the whole fleet."""
    # A plain target may return, or belong to another watch that shares the ledger.
    crowded = len(ledger.counts) > MOST_NODES
    counts = {
        name: count
        for name, count in ledger.counts.items()
        if all_nodes is None
        or name in all_nodes
        or ((is_a_list or not count.machine) and not crowded)
    }
    for name, count in seen.items():
        old = counts.get(name)
        if count.gpus > (old.gpus if old and old.machine == count.machine else 0):
            counts[name] = count
    marked = [
        (name, it)
        for name, it in {**ledger.known_issues, **known_issues}.items()
        if it and (name in counts or name in seen)
    ]
    # If they do not all fit, keep those that forbid a restart.
    marked.sort(key=lambda each: (not (each[1].failed_memory or each[1].suspected_dead), each[0]))
    gone = ledger.counts.keys() - counts.keys()
    accepted = {name: it for name, it in ledger.accepted.items() if name not in gone}
    kept = dict(marked[:_MOST_KNOWN_ISSUES])
    return replace(ledger, counts=counts, known_issues=kept, accepted=accepted)


def with_intervals(ledger: Ledger, seen: Mapping[str, float]) -> Ledger:
    """Store collect intervals. 0 means not slow. Small changes are ignored, to save writes."""
    intervals = dict(ledger.intervals or {})
    for name, interval in seen.items():
        if abs(interval - intervals.get(name, 0)) > intervals.get(name, 0) / 2:
            intervals[name] = round(interval)
    kept = {name: it for name, it in intervals.items() if it and name in ledger.counts}
    return replace(ledger, intervals=kept or UNSET)


def remembered(node: Node, ledger: Ledger) -> Node:
    """Return the node, expecting at least as many GPUs as it has exported before."""
    count = ledger.counts.get(node.name)
    if not count or count.machine != node.machine or node.partly_hidden:
        return node
    if count.gpus <= (node.expected or 0):
        return node
    source = "the count seen before; `gpuvigil release` resets it"
    return replace(node, expected=count.gpus, expected_from=source, expected_may_be_shares=False)
