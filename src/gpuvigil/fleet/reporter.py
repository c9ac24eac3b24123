"""Builds a watch's report, and announces the findings that are about the whole fleet."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.ledger import SPLIT_THE_FLEET, too_many_nodes
from gpuvigil.core.monitoring.agent_findings import policy_invalid
from gpuvigil.core.monitoring.diagnosis import diagnose
from gpuvigil.core.monitoring.report import AuditRequirements, Report, conclude
from gpuvigil.fleet.ledger_sync import LedgerSync
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.fleet.turns import AT_A_TIME


class Reporter:
    def __init__(
        self, nodes: FleetNodes, ledger_sync: LedgerSync, requirements: AuditRequirements
    ) -> None:
        self._nodes = nodes
        self._ledger_sync = ledger_sync
        self._requirements = requirements
        self.announced: tuple[Finding, ...] = ()

    def prepare_report(self) -> Callable[[], Report]:
        """Return a function that builds the report of this moment. A thread may call it."""
        nodes, notes = self._nodes, self._policy_note()
        shown = [it.debounced.shown for it in nodes.states.values() if it.debounced]
        unchecked = [(it.node, it.scrapes) for it in nodes.states.values() if not it.debounced]
        inventory, now = replace(nodes.inventory, findings=self._own_findings()), datetime.now(UTC)

        def build() -> Report:
            first = (diagnose(*it, nodes.detection) for it in unchecked)
            report = conclude(inventory, [*shown, *first], self._requirements, now)
            return replace(report, findings=(*report.findings, *notes))

        return build

    async def announce(self) -> None:
        """Emit an event for each finding about the fleet that has come or gone."""
        findings = self._own_findings() + self._policy_note()
        # A whole report costs much time, and only in these cases can it add a finding.
        if self._requirements.expect_total or not self._nodes.included:
            build, is_large = self.prepare_report(), len(self._nodes.states) > AT_A_TIME
            findings = (await asyncio.to_thread(build) if is_large else build()).findings
        self._nodes.emit_changes(None, self.announced, findings)
        self.announced = findings

    def _own_findings(self) -> tuple[Finding, ...]:
        coverage = self._nodes.coverage
        of_prometheus = (coverage,) if isinstance(coverage, Finding) else ()
        refusal = too_many_nodes(len(self._nodes.included))
        of_size = (Finding(Code.FLEET_TOO_LARGE, refusal, SPLIT_THE_FLEET),) if refusal else ()
        return (
            *self._nodes.inventory.findings,
            *of_prometheus,
            *self._ledger_sync.findings,
            *of_size,
        )

    def _policy_note(self) -> tuple[Finding, ...]:
        error = self._nodes.policy_source.error
        return (policy_invalid("the watch", error),) if error else ()
