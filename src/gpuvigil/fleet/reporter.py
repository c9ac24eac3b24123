"""Builds a watch's report, and announces the findings that are about the whole fleet."""

from datetime import UTC, datetime

from msgspec.structs import replace

from gpuvigil.core.model.findings import Finding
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
        self._announced: tuple[Finding, ...] = ()

    def report(self) -> Report:
        nodes = self._nodes
        shown = [
            it.debounced.shown if it.debounced else nodes.diagnose(it)
            for it in nodes.states.values()
        ]
        inventory = replace(nodes.inventory, findings=self._own_findings())
        return conclude(inventory, shown, self._requirements, datetime.now(UTC))

    def announce(self) -> None:
        """Emit an event for each finding about the fleet that has come or gone."""
        # A whole report costs much time, and only in these cases can it add a finding.
        needs_report = self._requirements.expect_total or not self._nodes.included
        findings = self.report().findings if needs_report else self._own_findings()
        self._nodes.emit_changes(None, self._announced, findings)
        self._announced = findings

    def _own_findings(self) -> tuple[Finding, ...]:
        coverage = self._nodes.coverage
        of_prometheus = (coverage,) if isinstance(coverage, Finding) else ()
        return (*self._nodes.inventory.findings, *of_prometheus, *self._ledger_sync.findings)
