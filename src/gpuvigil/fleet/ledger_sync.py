"""Copies what the ledger remembers to the nodes' states, and what they have learnt back to it."""

import math
from collections.abc import Callable, Iterable

from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.ledger import (
    Count,
    Ledger,
    with_accepted,
    with_accepted_results,
    with_intervals,
    with_knowledge,
    with_recoveries,
)
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.fleet.turns import in_turns

_CLOCK_SLACK = 15.0
_REMEDY = (
    "If the ledger is from a newer gpuvigil, upgrade this one, and do not delete the ledger. "
    "Otherwise fix the cause that this finding names. Until the ledger can be read and written, "
    "nothing is repaired or quarantined, and faults that an earlier watch saw are not known."
)


class LedgerSync:
    def __init__(self, platform: Restarter, nodes: FleetNodes, clock: Callable[[], float]) -> None:
        self.findings: tuple[Finding, ...] = ()
        self._platform = platform
        self._nodes = nodes
        self._clock = clock
        self._releases: set[tuple[str, float]] = set()
        self._adopted_at = -math.inf

    def note_trouble(self, trouble: str | None) -> None:
        """Note why the ledger cannot be read or written, or None if it can."""
        self.findings = (Finding(Code.LEDGER_UNUSABLE, trouble, _REMEDY),) if trouble else ()

    def adopt(self, ledger: Ledger) -> None:
        """Apply the ledger's releases, known issues and quarantines to the nodes."""
        nodes, now = self._nodes, self._clock()
        for name, stamp in ledger.released.items() - self._releases:
            self._releases.add((name, stamp))
            if state := nodes.states.get(name):
                state.forget()
                # A release by a clock that is ahead must not cover a fault that came after it.
                if stamp <= now + _CLOCK_SLACK:
                    state.node_faults.acknowledge(
                        until := stamp if stamp <= now else self._adopted_at
                    )
                    state.checks.acknowledge(until)
        self._adopted_at = now
        for name in ledger.known_issues.keys() - nodes.ledger.known_issues.keys():
            if state := nodes.states.get(name):
                state.recall(ledger)
        for name in ledger.accepted.keys() | nodes.ledger.accepted.keys():
            if state := nodes.states.get(name):
                state.checks.adopt(ledger.accepted.get(name, ()))
        if ledger.counts is not nodes.ledger.counts:
            self._platform.remember({name: it.machine for name, it in ledger.counts.items()})
        nodes.ledger = ledger
        nodes.faults.adopt(ledger)

    async def nodes_with_news(self, ledger: Ledger) -> list[str]:
        """Return the nodes that may have learnt something that the ledger does not have."""
        known = {*ledger.known_issues, *(ledger.intervals or ())}
        return [
            name
            async for batch in in_turns(self._nodes.states)
            for name in batch
            if (state := self._nodes.states.get(name))
            and (name in known or state.has_news(ledger.counts.get(name)))
        ]

    def updated(self, names: Iterable[str], ledger: Ledger) -> Ledger | None:
        """Return the ledger with what these nodes have learnt, or None if nothing is new."""
        self.adopt(ledger)
        nodes = self._nodes
        states = [(name, nodes.states[name]) for name in names if name in nodes.states]
        faults = ((name, it.node_faults) for name, it in states)
        accepted = {name: it.accepted for name, it in faults if it.tracked_unknowns}
        counts = {name: Count(it.node.machine, it.most_exported) for name, it in states}
        issues = {
            name: it.known_issues
            for name, it in states
            if name in ledger.known_issues or it.findings
        }
        intervals = {name: it.scrapes.observed_interval for name, it in states if it.scrapes.page}
        changed = with_accepted(with_recoveries(ledger, self._has_working_exporter), accepted)
        all_nodes = nodes.states if nodes.has_every_node else None
        changed = with_knowledge(changed, counts, issues, all_nodes, nodes.inventory.is_a_list)
        changed = with_intervals(changed, intervals)
        results = {name: it.checks.accepted for name, it in states if it.checks.has_accepted}
        changed = with_accepted_results(changed, results)
        return None if changed == ledger else changed

    def _has_working_exporter(self, name: str) -> bool:
        context = self._nodes.context(name)
        return bool(context and context.has_working_exporter)
