"""Builds a watch's report, and announces the findings that are about the whole fleet."""

from datetime import UTC, datetime

from msgspec.structs import replace

from gpuvigil.core.model.findings import Finding
from gpuvigil.core.monitoring.agent_findings import policy_invalid
from gpuvigil.core.monitoring.report import AuditRequirements, Report, conclude
from gpuvigil.fleet.ledger_sync import LedgerSync
from gpuvigil.fleet.nodes import FleetNodes


class Reporter:
    def __init__(
        self, nodes: FleetNodes, ledger_sync: LedgerSync, requirements: AuditRequirements
    ) -> None:
        self._nodes = nodes
        self._ledger_sync = ledger_sync
        self._requirements = requirements
        self.announced: tuple[Finding, ...] = ()

    def report(self) -> Report:
        nodes = self._nodes
        shown = [
            it.debounced.shown if it.debounced else nodes.diagnose(it)
            for it in nodes.states.values()
        ]
        inventory = replace(nodes.inventory, findings=self._own_findings())
        report = conclude(inventory, shown, self._requirements, datetime.now(UTC))
        return replace(report, findings=(*report.findings, *self._policy_note()))

    def announce(self) -> None:
        """Emit an event for each finding about the fleet that has come or gone."""
        # A whole report costs much time, and only in these cases can it add a finding.
        needs_report = self._requirements.expect_total or not self._nodes.included
        findings = (
            self.report().findings if needs_report else self._own_findings() + self._policy_note()
        )
        self._nodes.emit_changes(None, self.announced, findings)
        self.announced = findings

    def _own_findings(self) -> tuple[Finding, ...]:
        coverage = self._nodes.coverage
        of_prometheus = (coverage,) if isinstance(coverage, Finding) else ()
        return (*self._nodes.inventory.findings, *of_prometheus, *self._ledger_sync.findings)

    def _policy_note(self) -> tuple[Finding, ...]:
        error = self._nodes.policy_source.error
        return (policy_invalid("the watch", error),) if error else ()
