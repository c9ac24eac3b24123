"""The state that a watch keeps for one node, and how each scrape or report updates it."""

import re
from collections.abc import Callable, Set

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks.gpu import memory_failed
from gpuvigil.core.checks.judgement import Judgement
from gpuvigil.core.checks.node_checks import CheckRules, NodeChecks
from gpuvigil.core.health.fault_findings import RemedyContext, reported, with_faults, with_judgement
from gpuvigil.core.health.fault_tracking import TrackedFaults
from gpuvigil.core.health.node_faults import NodeFaults
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Count, KnownIssues, Ledger, remembered
from gpuvigil.core.model.scrape import Page, Scrape
from gpuvigil.core.monitoring import agent_findings, leak, prometheus_coverage, remedies
from gpuvigil.core.monitoring.causes import Diagnostics, allow_for_start, explain
from gpuvigil.core.monitoring.debounce import DebouncedStatus, debounce
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.monitoring.scrape_state import (
    ScrapeState,
    after_restart,
    observe,
    recalled,
    with_agent_answer,
)
from gpuvigil.core.remediation.repair import RepairContext, may_have_a_dead_gpu
from gpuvigil.core.sharing import shared
from gpuvigil.core.text import span

# A repair keeps a node starting for about twice the grace.
_GRACES_OF_STARTING, _LEAST_STARTING = 5, 300.0
_RESTARTS_IN_A_LOOP = 3


class TrackingConfig(Struct, frozen=True):
    """The part of a watch's settings that each node's state needs."""

    detection: DetectionConfig
    interval: float
    hold: float
    needs_agent: bool


class NodeState:
    def __init__(self, node: Node, config: TrackingConfig, ledger: Ledger) -> None:
        self.node = node
        self.context: RepairContext | None = None
        """The result of the last check."""
        self.debounced: DebouncedStatus | None = None
        self._config = config
        self._listed_at = float("-inf")
        self._starting_since: float | None = None
        self._restarts = 0
        self.has_problems = False
        self._memory: leak.Samples = ()
        self._memory_finding: Finding | None = None
        self.node_faults = NodeFaults(node.name, config.hold)
        self.checks = NodeChecks(config.detection.check_times)
        self.scrapes = ScrapeState()
        self.diagnostics: Diagnostics | None = None
        self.forget()
        self.recall(ledger)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.debounced.shown.findings if self.debounced else ()

    @property
    def judgement(self) -> Judgement:
        """The checks as they are shown."""
        return self.debounced.shown.checks if self.debounced else Judgement()

    @property
    def host(self) -> str:
        """What the node's agent calls it, if that says more than its name."""
        told = self.node_faults.agents_name
        return "" if told.partition(".")[0] == re.split("[.:]", self.node.name)[0] else told

    @property
    def known_issues(self) -> KnownIssues | None:
        gpu_series = self.scrapes.gpu_series
        results = self.checks.page.report.results
        failed = tuple(
            sorted(it.part.gpu for it in results if it.check == memory_failed.CHECK.name)
        )
        lost = {
            uuid: tuple(sorted(it.lost_fields)) for uuid, it in gpu_series.items() if it.lost_fields
        }
        suspected_dead = self._suspected_dead or any(
            series.needs_reset for series in gpu_series.values()
        )
        if not (failed or lost or suspected_dead):
            return None
        return KnownIssues(
            self.node.machine, self.node.restart_targets.version, failed, lost, suspected_dead
        )

    def has_news(self, stored: Count | None) -> bool:
        """Return False if it certainly has nothing for the ledger. It is asked very often."""
        is_counted = stored and stored.machine == self.node.machine
        return bool(
            self.most_exported > (stored.gpus if stored and is_counted else 0)
            or self.has_problems
            or self.checks.page.report.results
            or self.node_faults.released
            or self.scrapes.observed_interval
            or self.node_faults.tracked_unknowns
            or self.checks.has_accepted
        )

    @property
    def gpus(self) -> set[str]:
        return {*self.scrapes.gpu_series, *(gpu.uuid for gpu in self.node.known_gpus)}

    def believed_faults(self, in_the_fleet: Callable[[], Set[str]]) -> TrackedFaults:
        """Return the faults. One about a GPU that is known to be in another node is not trusted."""
        own = {"", *self.gpus}
        return {
            device_key: tracked
            if tracked.fault.gpu in own
            or self.node_faults.holds(device_key)
            or tracked.fault.gpu not in in_the_fleet()
            else replace(tracked, trusted=False)
            for device_key, tracked in self.node_faults.tracked_faults.items()
        }

    def forget(self) -> None:
        self.scrapes = ScrapeState(
            by_agent=self.scrapes.by_agent, agent_answer=self.scrapes.agent_answer
        )
        self.checks.forget_page()
        self.most_exported = 0
        self._suspected_dead = False
        self._suspect_since: float | None = None

    def recall(self, ledger: Ledger) -> None:
        """Load what the ledger knows about the node, unless this process has seen its GPUs."""
        count = ledger.counts.get(self.node.name)
        if count and count.machine == self.node.machine and not self.scrapes.page:
            interval = (ledger.intervals or {}).get(self.node.name, 0)
            self.scrapes = replace(self.scrapes, observed_interval=interval)
        known_issues = ledger.known_issues.get(self.node.name)
        if (
            known_issues
            and known_issues.machine == self.node.machine
            and not self.scrapes.gpu_series
        ):
            same_version = self.node.restart_targets.version in ("", known_issues.version)
            gpu_series = recalled(
                known_issues.failed_memory, known_issues.lost_fields if same_version else {}
            )
            for gpu in known_issues.failed_memory:
                self.checks.page.recall(memory_failed.CHECK.name, gpu, memory_failed.FAILED)
            self.scrapes, self._suspected_dead = (
                replace(self.scrapes, gpu_series=gpu_series),
                known_issues.suspected_dead,
            )

    def note_listing(self, node: Node, ledger: Ledger, now: float) -> None:
        if now < self._listed_at:
            return
        if node is self.node and not node.starting and remembered(node, ledger) is node:
            self._listed_at, self._starting_since, self._restarts = now, None, 0
            return
        old, before, after = self.node, self.node.restart_targets, node.restart_targets
        if node.machine != old.machine:
            self.node_faults = NodeFaults(node.name, self._config.hold)
            self.checks = NodeChecks(self._config.detection.check_times)
            self.scrapes = replace(self.scrapes, agent_answer=None)
            self.forget()
        if before.version and not after.version:
            # There is no version while the pod is replaced, so keep the last one to compare with.
            node = replace(node, restart_targets=replace(after, version=before.version))
        new_version = bool(before.version) and node.restart_targets.version != before.version
        if new_version or after.run != before.run or node.source != old.source:
            self.note_restart(new_version)
        self.node, self._listed_at = self._unless_looping(remembered(node, ledger), now), now

    def note_restart(self, new_version: bool = False) -> None:
        self.scrapes = after_restart(self.scrapes, new_version)
        self._memory, self._memory_finding = (), None
        self._restarts += 1

    def note_scrape(self, scrape: Scrape) -> None:
        self.scrapes = observe(self.scrapes, scrape, self.node, self._config.detection)
        if isinstance(scrape.result, Page) and not self.node.partly_hidden:
            self.most_exported = max(self.most_exported, len(scrape.result.gpus))

    def note_page(self, rules: CheckRules) -> None:
        """Run the checks on the latest page."""
        frozen_after = self._config.detection.frozen_after(self.scrapes.informed(self.node))
        self.checks.note_page(self.node, self.scrapes, frozen_after, rules)

    def note_agent_answer(
        self, agent_answer: ReceivedReport | AgentUnreachable | None, now: float
    ) -> None:
        if isinstance(agent_answer, ReceivedReport) and (told := agent_answer.report.checks):
            report = replace(agent_answer.report, checks=self.checks.kept(told))
            agent_answer = replace(agent_answer, report=report)
        if agent_answer:
            self.scrapes = with_agent_answer(self.scrapes, agent_answer, self.node, now)
        else:
            self.scrapes = replace(self.scrapes, agent_answer=None)
        self.checks.note_agent_answer(self.scrapes.agent_answer)

    def note_memory(self, used: float | None, now: float) -> None:
        """Note the exporter's memory use. If the platform does not know it, use the page."""
        scrapes, interval = self.scrapes, self._config.interval
        if not used and scrapes.page and not scrapes.no_metrics:
            used = scrapes.page.resident_bytes
        if used:
            self._memory = leak.with_sample(self._memory, now, used, interval)
        ceiling = self._config.detection.memory_ceiling or self.node.restart_targets.memory_limit
        self._memory_finding = shared(leak.leak_finding(self.node, self._memory, ceiling, interval))

    def conclude(
        self,
        diagnosis: Diagnosis,
        diagnostics: Diagnostics | None,
        coverage: prometheus_coverage.PrometheusCoverage | None,
        remedy_context: RemedyContext,
        now: float,
    ) -> Diagnosis:
        """Finish a check, and return the diagnosis that is now shown for the node."""
        node, config = diagnosis.node, self._config
        self.diagnostics = diagnostics
        found, judgement = [*self.node_faults.findings(node, remedy_context)], self.checks.judgement
        if (rows := self.scrapes.agent_rows) and not self.scrapes.received:
            found = [*reported(rows, node, remedy_context, judgement), *found]
        has_agent = node.agent or self.scrapes.by_agent or Code.AGENT_UNHEARD in diagnosis.problems
        # Only a scrape shows whether the exporter is an agent.
        is_unasked = node.source and not self.scrapes.tries
        if config.needs_agent and not (has_agent or is_unasked or node.unavailable):
            found.append(agent_findings.NO_AGENT)
        tracked = (
            it.fault for it in self.node_faults.tracked_faults.values() if not it.acknowledged
        )
        diagnosis = with_judgement(with_faults(diagnosis, found), judgement, tracked)
        diagnosis = explain(diagnosis, diagnostics)
        if self._memory_finding and node.source and not self.scrapes.by_agent:
            diagnosis = diagnosis.with_findings(self._memory_finding)
        if coverage:
            diagnosis = prometheus_coverage.join(diagnosis, coverage)
        context = RepairContext(
            diagnosis,
            diagnostics.hostengine if diagnostics else None,
            confirmed_healthy=agent_findings.healthy_gpus(self.scrapes.received),
            by_agent=self.scrapes.by_agent,
        )
        self._update_suspected_dead(context, now)
        self.context = replace(context, suspected_dead=self._suspected_dead)

        detection = config.detection
        hold = 2 * max(detection.frozen_after(node), detection.settle_time, config.interval)
        hold += detection.grace if node.starting else 0
        self.debounced = debounce(self.debounced, allow_for_start(diagnosis), now, hold)
        self.has_problems = bool(self.debounced.shown.problems)
        return self.debounced.shown

    def _update_suspected_dead(self, context: RepairContext, now: float) -> None:
        """Remember that a GPU may be dead, also when the other GPUs later lose their metrics."""
        diagnosis = context.diagnosis
        if may_have_a_dead_gpu(context):
            self._suspect_since = now if self._suspect_since is None else self._suspect_since
            # When a whole page freezes, that can take two collections.
            lasted = now - self._suspect_since > 2 * self._config.detection.interval(self.node)
            self._suspected_dead = self._suspected_dead or lasted
            return
        self._suspect_since = None
        if self._suspected_dead and Code.UNDECIDED not in diagnosis.problems:
            fresh = {device.fresh for device in diagnosis.devices if device.exported}
            self._suspected_dead = not fresh or False in fresh

    def _unless_looping(self, node: Node, now: float) -> Node:
        """Report `exporter-restarting` for an exporter that has been starting for too long."""
        if not node.starting:
            self._starting_since, self._restarts = None, 0
            return node
        self._starting_since = now if self._starting_since is None else self._starting_since
        age = now - self._starting_since
        if age < max(_GRACES_OF_STARTING * self._config.detection.grace, _LEAST_STARTING):
            return node
        loop = Finding(
            Code.EXPORTER_RESTARTING,
            f"the exporter has been restarting for {span(age)}",
            remedies.numbered(
                "Another restart will not help.",
                node.runbook,
                f"See why it stops: `{node.runbook.exporter_log}`",
                "Look for a cron job or a timer that restarts it.",
            ),
        )
        found = (loop,) if self._restarts >= _RESTARTS_IN_A_LOOP else ()
        return replace(node, starting=None, findings=(*node.findings, *found))
