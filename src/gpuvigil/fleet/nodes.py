"""The nodes of a watch's inventory, and what is known of each."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from gpuvigil.config.fleet import Config
from gpuvigil.config.policy import open_policy
from gpuvigil.core.checks.judgement import check_changes
from gpuvigil.core.checks.node_checks import check_rules
from gpuvigil.core.health.fault_findings import RemedyContext
from gpuvigil.core.interfaces import Platform
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.events import Emit, changes, removal
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Inventory, Node, is_chosen
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.scrape import Scrape
from gpuvigil.core.monitoring.causes import NO_METRICS_CODES, Diagnostics
from gpuvigil.core.monitoring.diagnosis import Diagnosis, diagnose
from gpuvigil.core.monitoring.node_state import NodeState, TrackingConfig
from gpuvigil.core.monitoring.prometheus_coverage import PrometheusCoverage
from gpuvigil.core.remediation.budget import FleetCounts
from gpuvigil.core.remediation.quarantine_budget import QuarantineBudget, quarantine_budget
from gpuvigil.core.remediation.repair import RepairContext, repairable_finding
from gpuvigil.fleet.checks import FleetChecks
from gpuvigil.fleet.faults import FleetFaults
from gpuvigil.fleet.turns import in_turns

_STARTING = Finding(
    Code.UNDECIDED, "the watch has just started", "Wait until its first sweep has ended."
)


class FleetNodes:
    """Holds each node's state, and emits an event when a node's findings change."""

    def __init__(
        self, platform: Platform, config: Config, emit: Emit, clock: Callable[[], float]
    ) -> None:
        self.states: dict[str, NodeState] = {}
        self.faults = FleetFaults(self.states, clock, self._show_new_fault)
        self.inventory = Inventory("unknown", "nothing yet", (), (_STARTING,))
        """The last inventory, without its nodes."""
        self.ledger = Ledger()
        """The last ledger that was read or written."""
        self.coverage: PrometheusCoverage | Finding | None = None
        """What Prometheus last said, or why it did not answer."""
        self.included: list[Node] = []
        """The nodes that are not excluded."""
        self.sweeps = 0
        self._platform = platform
        self._only, self._selector = frozenset(config.platform.nodes), config.platform.selector
        self.is_narrowed = config.platform.is_narrowed
        self.policy_source = open_policy(config.policy)
        self.policy = self.policy_source()
        self.remedy_context = RemedyContext(self.policy.xids, config.ledger_flags)
        self.checks = FleetChecks(check_rules(self.policy.checks, config.ledger_flags))
        self.detection = config.detection
        self._clock = clock
        self._tracking = TrackingConfig(
            config.detection,
            config.watch.interval,
            config.quarantine.hold,
            needs_agent=config.quarantine.enabled,
        )
        self._emit = emit
        self._now = asyncio.get_running_loop().time
        self._failing: set[str] = set()

    @property
    def has_every_node(self) -> bool:
        """Whether a node that is not here has really left the fleet."""
        # The first sweeps may have begun before the platform knew which nodes to remember.
        return self.sweeps > 1 and not self.inventory.findings and not self.is_narrowed

    async def listed_names(self) -> set[str]:
        """Ask the platform for its nodes, and change nothing."""
        listed = (await self._platform.inventory()).nodes
        return {it.name for it in listed if is_chosen(it, self._only, self._selector)}

    async def take_inventory(self) -> Inventory:
        """Ask the platform for its nodes. Add the new ones, and drop those that are gone."""
        listed_at = self._now()
        inventory = await self._platform.inventory()
        chosen = (it for it in inventory.nodes if is_chosen(it, self._only, self._selector))
        nodes = {it.name: it for it in (chosen if self.is_narrowed else inventory.nodes)}
        is_first = _STARTING in self.inventory.findings
        self.inventory = replace(inventory, nodes=())
        gone = self.states.keys() - nodes.keys()
        self.checks.note_inventory(nodes.values(), gone, self._clock())
        for name in gone:
            self._failing.discard(name)
            findings = self.states.pop(name).findings
            if inventory.is_a_list:
                self._emit(removal(name, findings))
            else:
                self.emit_changes(name, findings, ())
        if is_first and inventory.is_a_list and not self.is_narrowed:
            # The list may have shrunk while no watch ran.
            for name in sorted(self.ledger.counts.keys() - nodes.keys()):
                self._emit(removal(name, ()))
        async for batch in in_turns(nodes.values()):
            for node in batch:
                if not (state := self.states.get(node.name)):
                    state = self.states[node.name] = NodeState(node, self._tracking, self.ledger)
                state.note_listing(node, self.ledger, listed_at)
        self.faults.adopt(self.ledger)
        self.included = [node for node in nodes.values() if not node.is_excluded]
        return inventory

    def refresh_policy(self) -> bool:
        """Reload the policy if its file has changed. Return whether the policy is another one."""
        before, self.policy = self.policy, self.policy_source()
        self.remedy_context = replace(self.remedy_context, xids=self.policy.xids)
        if self.policy != before:
            self.checks.rules = check_rules(self.policy.checks, self.remedy_context.flags)
        return self.policy != before

    def quarantine_budget(self) -> QuarantineBudget:
        return quarantine_budget(self.policy, self.included)

    def counts(self) -> FleetCounts:
        failed = {it.node for it in self.ledger.attempts if it.failure_stands}
        return FleetCounts(
            len(self.included), self._failing, set(filter(self._has_no_metrics, failed))
        )

    def context(self, name: str) -> RepairContext | None:
        """Return what the node's last check found."""
        return self.states[name].context if name in self.states else None

    def note_restart(self, name: str) -> None:
        """Note a restart of the exporter that the platform cannot see."""
        if name in self.states:
            self.states[name].note_restart()

    def note_agent_answer(
        self, state: NodeState, answer: ReceivedReport | AgentUnreachable | None
    ) -> None:
        state.note_agent_answer(answer, self._now())
        self._judge(state)
        self.faults.note_agent_answer(state)

    def note_scrape(self, state: NodeState, scrape: Scrape | None) -> None:
        """`scrape` is None for a node that has no exporter now."""
        if scrape:
            state.note_scrape(scrape)
        state.note_page(self.checks.rules)
        self._judge(state)
        if scrape:
            self.faults.note_page(state)

    def diagnose(self, state: NodeState) -> Diagnosis:
        return diagnose(state.node, state.scrapes, self.detection)

    def conclude(
        self, state: NodeState, diagnosis: Diagnosis, diagnostics: Diagnostics | None
    ) -> None:
        """End a check of the node."""
        name, before, checks_before = state.node.name, state.findings, state.judgement
        coverage = self.coverage if isinstance(self.coverage, PrometheusCoverage) else None
        shown = state.conclude(diagnosis, diagnostics, coverage, self.remedy_context, self._now())
        self.emit_changes(name, before, shown.findings)
        if shown.checks is not checks_before:
            for event in check_changes(name, checks_before, shown.checks):
                self._emit(event)
        if shown.findings and repairable_finding(shown):
            self._failing.add(name)
        else:
            self._failing.discard(name)

    def emit_changes(
        self, name: str | None, before: tuple[Finding, ...], after: tuple[Finding, ...]
    ) -> None:
        if before != after:
            for event in changes(name, before, after):
                self._emit(event)

    def _judge(self, state: NodeState) -> None:
        if self.states.get(state.node.name) is state:
            state.checks.adopt(self.ledger.accepted.get(state.node.name, ()))
            self.checks.judge(state.node, state.checks, self._clock())

    def _show_new_fault(self, state: NodeState) -> None:
        # A fault must not wait for the node's next check.
        self.conclude(state, self.diagnose(state), state.diagnostics)

    def _has_no_metrics(self, name: str) -> bool:
        if name not in self.states:
            return False
        context = self.context(name)
        return not context or bool(context.diagnosis.problems & {*NO_METRICS_CODES, Code.UNDECIDED})
