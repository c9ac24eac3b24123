"""The limits on repairs. They are computed from the ledger, so they survive a crash."""

import math
from collections.abc import Sequence, Set

from msgspec import Struct

from gpuvigil.core.model.ledger import DAY, HOUR, Actor, Ledger, Outcome
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.text import counted, natural_order


class Budget(Struct, frozen=True):
    max_concurrent_percent: float = 1.0
    max_attempts: int = 2
    max_per_hour: int = 20
    outage_percent: float = 25.0

    def at_a_time(self, nodes: int) -> int:
        return max(1, math.ceil(nodes * self.max_concurrent_percent / 100))


class FleetCounts(Struct, frozen=True):
    nodes: int
    failing: Set[str]
    """The nodes with a finding that a restart can fix."""
    repair_failed: Set[str] = frozenset()
    """The nodes that still have no metrics after a failed repair."""

    def is_outage(self, budget: Budget) -> bool:
        failing = len(self.failing | self.repair_failed)
        return failing > 1 and 100 * failing >= budget.outage_percent * self.nodes


def queued(queue: Sequence[str], waiting: Set[str], ledger: Ledger) -> list[str]:
    """Return the repair queue, first come first served.

    Nodes that arrive together are ordered by name, starting after the last repaired node. So a
    restarted watch, which has lost its queue, does not always start with the same nodes.
    """
    last = natural_order(ledger.attempts[-1].node if ledger.attempts else "")
    newcomers = sorted(waiting - {*queue}, key=natural_order)
    newcomers.sort(key=lambda name: natural_order(name) <= last)
    return [name for name in queue if name in waiting] + newcomers


def over_budget(
    node: str, ledger: Ledger, counts: FleetCounts, budget: Budget, now: float
) -> Refusal | None:
    running = ledger.open_attempts
    if len(ledger.attempts_on(node, now)) >= budget.max_attempts:
        spent = f"it has had {counted(budget.max_attempts, 'attempt')} in a day"
        return Refusal(
            SkipReason.NODE_BUDGET, f"{spent}; check it, then run `gpuvigil repair {node}`"
        )
    if any(attempt.by is Actor.PERSON or attempt.node == node for attempt in running):
        return Refusal(SkipReason.BUSY, "another repair is running")
    if counts.is_outage(budget) and (refusal := _during_outage(node, ledger, counts, now)):
        return refusal
    if sum(attempt.started > now - HOUR for attempt in ledger.attempts) >= budget.max_per_hour:
        return Refusal(
            SkipReason.HOURLY_BUDGET,
            f"{counted(budget.max_per_hour, 'repair')} started in the last hour, which is "
            "--max-per-hour",
        )
    at_a_time = budget.at_a_time(counts.nodes)
    if len(running) >= at_a_time:
        return Refusal(
            SkipReason.BUSY, f"only {counted(at_a_time, 'node')} may be repaired at a time"
        )
    return None


def _during_outage(node: str, ledger: Ledger, counts: FleetCounts, now: float) -> Refusal | None:
    """In an outage, repair one node first.

    The cause is probably shared, and restarts may not help.
    """
    telling = [
        attempt
        for attempt in ledger.attempts
        if attempt.in_outage
        and attempt.outcome in (Outcome.REPAIRED, Outcome.FAILED)
        and attempt.started > now - DAY
        and not ledger.is_released(attempt)
    ]
    last = max(telling, key=lambda attempt: attempt.ended or 0, default=None)
    many = "many nodes are failing"
    if last and last.outcome is Outcome.REPAIRED and (last.ended or 0) > now - HOUR:
        return None
    if (
        last
        and last.failure_stands
        and last.node in (counts.failing | counts.repair_failed) - {node}
    ):
        return Refusal(SkipReason.OUTAGE, f"{many}, and a repair of {last.node} did not help")
    if ledger.open_attempts:
        return Refusal(SkipReason.BUSY, f"{many}, so one node is tried first")
    return None
