"""What must outlive the process: each node's count of GPUs, and every repair attempt.

These types are the stored format. A change to them needs a new VERSION and a migration.
"""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.controls import Unit
from gpuvigil.core.inventory import Node

VERSION = 1
HOUR = 3600.0
DAY = 24 * HOUR


class Actor(StrEnum):
    WATCH = "watch"
    PERSON = "person"


class Outcome(StrEnum):
    CURED = "cured"
    FAILED = "failed"
    STOPPED = "stopped"
    """Something forbade going on, so it says nothing about whether restarts help."""


class Attempt(Struct, frozen=True, omit_defaults=True):
    """Times are seconds since the epoch."""

    node: str
    by: Actor
    code: str
    finding: str
    started: float
    steps: tuple[Unit, ...]
    step_since: float
    step: int = 0
    issued: bool = False
    """Whether the current step's restart is known to have been asked for."""
    engine_answers: bool = False
    in_outage: bool = False
    outcome: Outcome | None = None
    result: str = ""
    ended: float | None = None
    evidence: bytes = b""
    """Packed by `formats.ledger`."""

    @property
    def position(self) -> tuple[object, ...]:
        return self.node, self.started, self.step, self.issued, self.outcome


class Count(Struct, frozen=True, array_like=True):
    machine: str
    gpus: int


class Ledger(Struct, frozen=True):
    version: int = VERSION
    counts: dict[str, Count] = {}
    released: dict[str, float] = {}
    """When a person last accepted each node as it is."""
    attempts: tuple[Attempt, ...] = ()
    """Oldest first."""

    @property
    def open_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome is None]

    def attempts_on(self, node: str, now: float) -> list[Attempt]:
        """Those of the last day that still count against it."""
        since = max(now - DAY, self.released.get(node, -DAY))
        return [it for it in self.attempts if it.node == node and it.started > since]


def with_attempt(ledger: Ledger, before: Attempt, after: Attempt) -> Ledger | None:
    """None if someone else has moved the attempt on."""
    if all(it.position != before.position for it in ledger.attempts):
        return None
    attempts = (after if it.position == before.position else it for it in ledger.attempts)
    return replace(ledger, attempts=tuple(attempts))


def with_release(ledger: Ledger, nodes: Iterable[str], now: float) -> Ledger:
    released = dict.fromkeys(nodes, now)
    counts = {name: count for name, count in ledger.counts.items() if name not in released}
    return replace(ledger, counts=counts, released=ledger.released | released)


def remembered(node: Node, ledger: Ledger) -> Node:
    """The node, expected to have no fewer GPUs than it once exported."""
    count = ledger.counts.get(node.name)
    if not count or count.machine != node.machine or node.partly_hidden:
        return node
    if count.gpus <= (node.expected or 0):
        return node
    source = "as seen before; gpuvigil release accepts fewer"
    return replace(node, expected=count.gpus, expected_from=source, expected_may_be_shares=False)
