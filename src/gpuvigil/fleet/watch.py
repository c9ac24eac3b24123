"""The audit, for ever: every node is looked at once an interval, each at its own moment."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.events import Emit, changes
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Inventory, State
from gpuvigil.core.model.ledger import (
    Count,
    Ledger,
    with_accepted,
    with_intervals,
    with_knowledge,
    with_recoveries,
)
from gpuvigil.core.model.scrape import Scrape
from gpuvigil.core.monitoring import node_state, prometheus_coverage
from gpuvigil.core.monitoring.causes import NO_METRICS_CODES, Diagnostics, needs_diagnostics
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.diagnosis import Diagnosis, diagnose
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.monitoring.report import AuditRequirements, Report, conclude
from gpuvigil.core.monitoring.scrape_state import agent_of
from gpuvigil.core.remediation.budget import FleetCounts
from gpuvigil.core.remediation.repair import RepairContext, repairable_finding
from gpuvigil.fleet.agent_poller import AgentPoller, most_long_polls
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.faults import FleetFaults
from gpuvigil.fleet.request_limiter import DEFAULT_CONCURRENCY, RequestLimiter
from gpuvigil.node.server import most_connections

# Memory and Prometheus are asked once in this many sweeps: by default once a minute.
_SLOW_SWEEPS = 4
# Waking up costs more than a look does, so nodes are started a few at a time.
_BATCHES = 50
_CLOCK_SLACK = 15.0
_STARTING = Finding(Code.UNDECIDED, "the watch has only just started", "Wait for a sweep.")
_MEND = (
    "Until the ledger can be read and written, nothing is repaired or marked, and a GPU that an "
    "earlier watch saw fail or go is not known. Fix the cause that is named here."
)


class Settings(Struct, frozen=True):
    interval: float = 15.0
    grace: float = 120.0
    only: Sequence[str] = ()
    memory_ceiling: float | None = None
    concurrency: int = DEFAULT_CONCURRENCY
    requirements: AuditRequirements = AuditRequirements()
    hold: float = 300.0
    needs_agent: bool = False


class Watch:
    """`clock` is the ledger's. All waiting goes by the loop's own time."""

    def __init__(
        self,
        platform: Restarter,
        detection: DetectionConfig,
        settings: Settings,
        emit: Emit,
        clock: Callable[[], float],
        query_coverage: CoverageQuery | None = None,
    ) -> None:
        self.sweeps = 0
        self.last_sweep: float | None = None
        self._platform = platform
        self._detection = detection
        self._settings = settings
        self._emit = emit
        self._clock = clock
        self._query_coverage = query_coverage
        self._now = asyncio.get_running_loop().time
        self._limiter = RequestLimiter(settings.concurrency, most_connections() + most_long_polls())
        self._inventory = Inventory("unknown", "nothing yet", (), (_STARTING,))
        self._nodes: dict[str, NodeState] = {}
        self.fleet_faults = FleetFaults(self._nodes, clock, self._show_fault)
        self._looks: dict[str, asyncio.Task[bool]] = {}
        self._failing: set[str] = set()
        self._agent_poller: AgentPoller | None = None
        self._included = 0
        self._ledger = Ledger()
        self._ledger_trouble: tuple[Finding, ...] = ()
        self._releases: set[tuple[str, float]] = set()
        self._adopted_at = -math.inf
        self._coverage: prometheus_coverage.PrometheusCoverage | Finding | None = None
        self._fleet_findings: tuple[Finding, ...] = ()
        self._swept_at = self._now()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._agent_poller = AgentPoller(
                self._platform, tasks, self._settings.interval, self._note_agent_answer
            )
            tasks.create_task(self._ask_now_and_then())
            while True:
                await self._sweep(tasks)

    @property
    def is_alive(self) -> bool:
        """Whether sweeps still come to an end. One where every exporter hangs takes long."""
        rounds = 1 + len(self._nodes) / self._limiter.count
        allowed = 3 * self._settings.interval + 6 * rounds * self._detection.timeout
        return self._now() - self._swept_at < allowed

    def report(self) -> Report:
        shown = [
            it.debounced.shown if it.debounced else diagnose(it.node, it.scrapes, self._detection)
            for it in self._nodes.values()
        ]
        inventory = replace(self._inventory, findings=self._gaps())
        return conclude(inventory, shown, self._settings.requirements, datetime.now(UTC))

    async def take_inventory(self) -> Inventory:
        listed_at, settings = self._now(), self._settings
        inventory = await self._platform.inventory()
        nodes = {
            it.name: it for it in inventory.nodes if not settings.only or it.name in settings.only
        }
        self._inventory = replace(inventory, nodes=())
        for name in self._nodes.keys() - nodes.keys():
            self._failing.discard(name)
            self._looks.pop(name, None)
            if self._agent_poller:
                self._agent_poller.drop(name)
            self._tell(name, self._nodes.pop(name).findings, ())
        each = node_state.Settings(
            self._detection,
            settings.interval,
            settings.grace,
            settings.memory_ceiling,
            settings.hold,
            settings.needs_agent,
        )
        for name, node in nodes.items():
            if name not in self._nodes:
                self._nodes[name] = NodeState(node, each, self._ledger)
            self._nodes[name].note_listing(node, self._ledger, listed_at)
        self.fleet_faults.adopt(self._ledger)
        absences = (node.unavailable for node in nodes.values())
        self._included = sum(not (it and it.state is State.EXCLUDED) for it in absences)
        return inventory

    def fleet_counts(self) -> FleetCounts:
        tried = {it.node for it in self._ledger.attempts if it.failure_stands}
        return FleetCounts(
            self._included, self._failing, set(filter(self._still_has_no_metrics, tried))
        )

    def context(self, name: str) -> RepairContext | None:
        return self._nodes[name].context if name in self._nodes else None

    async def check_now(self, name: str) -> RepairContext | None:
        known, listed_at = self._nodes.get(name), self._now()
        if not known and self._inventory.findings:
            raise PlatformError(self._inventory.findings[0].evidence)
        node = await self._platform.recheck(known.node) if known else None
        if not known or not node:
            return None
        # One node alone has no peers to be compared with.
        node = replace(node, higher_count=known.node.higher_count)
        known.note_listing(node, self._ledger, listed_at)
        if not await self._look(known, thorough=True):
            raise PlatformError("the node changed while we looked")
        return known.context

    def restarted(self, name: str) -> None:
        if name in self._nodes:
            self._nodes[name].note_restart()

    def adopt(self, ledger: Ledger) -> None:
        now = self._clock()
        for name, stamp in ledger.released.items() - self._releases:
            self._releases.add((name, stamp))
            if known := self._nodes.get(name):
                known.forget()
                # A clock that is ahead must not waive a fault that came after the release.
                if stamp <= now + _CLOCK_SLACK:
                    known.node_faults.acknowledge(stamp if stamp <= now else self._adopted_at)
        self._adopted_at = now
        for name in (
            ledger.known_issues.keys() & self._nodes.keys() - self._ledger.known_issues.keys()
        ):
            self._nodes[name].recall(ledger)
        self._ledger = ledger
        self.fleet_faults.adopt(ledger)
        self._platform.remember({name: count.machine for name, count in ledger.counts.items()})

    def note_ledger_trouble(self, trouble: str | None) -> None:
        self._ledger_trouble = (Finding(Code.LEDGER_UNUSABLE, trouble, _MEND),) if trouble else ()

    def with_knowledge(self, ledger: Ledger) -> Ledger | None:
        """None if nothing is new."""
        self.adopt(ledger)
        known = self._nodes.items()
        # The first sweeps may have begun before the platform knew which nodes to remember.
        whole = self.sweeps > 1 and not self._inventory.findings and not self._settings.only
        accepted = {
            name: it.node_faults.accepted for name, it in known if it.node_faults.tracked_unknowns
        }
        changed = with_knowledge(
            with_accepted(with_recoveries(ledger, self._has_working_exporter), accepted),
            {name: Count(it.node.machine, it.most_exported) for name, it in known},
            {
                name: it.known_issues
                for name, it in known
                if name in ledger.known_issues or it.findings
            },
            whole,
        )
        intervals = {name: it.scrapes.observed_interval for name, it in known if it.scrapes.page}
        changed = with_intervals(changed, intervals)
        return None if changed == ledger else changed

    async def _sweep(self, tasks: asyncio.TaskGroup) -> None:
        began, interval = self._now(), self._settings.interval
        await self.take_inventory()
        fleet = list(self._nodes.items())
        for position, (name, known) in enumerate(fleet):
            early = began + interval * position / len(fleet) - self._now()
            if early > interval / _BATCHES:
                await asyncio.sleep(early)
            # A node that hangs holds up neither the others nor the next sweep.
            if name not in self._looks or self._looks[name].done():
                self._looks[name] = tasks.create_task(self._look(known))
        tasks.create_task(self._finish([it for it in self._looks.values() if not it.done()]))
        await asyncio.sleep(began + interval - self._now())

    async def _finish(self, looks: list[asyncio.Task[bool]]) -> None:
        if looks:
            await asyncio.wait(looks)
        self.sweeps += 1
        self.last_sweep, self._swept_at = time.time(), self._now()
        # A whole report is dear, and only in these cases can it add a finding.
        adds = self._settings.requirements.expect_total or not self._included
        findings = self.report().findings if adds else self._gaps()
        self._tell(None, self._fleet_findings, findings)
        self._fleet_findings = findings

    async def _ask_now_and_then(self) -> None:
        await asyncio.sleep(self._settings.interval)
        while True:
            used = await self._platform.memory()
            for name, known in self._nodes.items():
                known.note_memory(used.get(name), self._now())
            if self._query_coverage:
                latest = (it.context.diagnosis for it in self._nodes.values() if it.context)
                self._coverage = await self._query_coverage(
                    prometheus_coverage.exported_uuids(latest)
                )
            await asyncio.sleep(_SLOW_SWEEPS * self._settings.interval)

    async def _look(self, known: NodeState, thorough: bool = False) -> bool:
        """`thorough` asks the hostengine whatever the exporter shows. False if it came to nothing:
        an answer of the old exporter must not speak for a new one."""
        name, run = known.node.name, known.node.restart_targets.run

        def overtaken() -> bool:
            return self._nodes.get(name) is not known or known.node.restart_targets.run != run

        scrape = None
        if (node := known.node).source:
            async with self._limiter.take(known.scrapes):
                started = self._now()
                result = await self._platform.scrape(node)
            scrape = Scrape(started, self._now(), result)
        agent = agent_of(known.node, known.scrapes, scrape.result if scrape else None)
        is_polled = self._agent_poller and self._agent_poller.has_no_room_for(name)
        if agent and (thorough or is_polled or not known.scrapes.agent_answer):
            async with self._limiter.take(known.scrapes):
                self._note_agent_answer(known, await self._platform.fetch_report(known.node, agent))
        if overtaken():
            return False
        if scrape:
            known.note_scrape(scrape)
            self.fleet_faults.note_page(known)
        if self._agent_poller:
            self._agent_poller.follow(known)

        diagnosis, diagnostics = diagnose(known.node, known.scrapes, self._detection), None
        if (thorough or needs_diagnostics(diagnosis)) and not known.scrapes.by_agent:
            async with self._limiter.take(known.scrapes):
                diagnostics = await self._platform.collect_diagnostics(known.node)
            if overtaken():
                return False
        self._conclude(known, diagnosis, diagnostics)
        return True

    def _conclude(
        self, known: NodeState, diagnosis: Diagnosis, diagnostics: Diagnostics | None
    ) -> None:
        name, before = known.node.name, known.findings
        coverage = (
            self._coverage
            if isinstance(self._coverage, prometheus_coverage.PrometheusCoverage)
            else None
        )
        shown = known.conclude(diagnosis, diagnostics, coverage, self._now())
        self._tell(name, before, shown.findings)
        if shown.findings and repairable_finding(shown):
            self._failing.add(name)
        else:
            self._failing.discard(name)

    def _note_agent_answer(
        self, known: NodeState, agent_answer: ReceivedReport | AgentUnreachable | None
    ) -> None:
        known.note_agent_answer(agent_answer, self._now())
        self.fleet_faults.note_agent_answer(known)

    def _show_fault(self, known: NodeState) -> None:
        """At once, and not at the node's next look."""
        self._conclude(
            known, diagnose(known.node, known.scrapes, self._detection), known.diagnostics
        )

    def _has_working_exporter(self, name: str) -> bool:
        context = self.context(name)
        return bool(context and context.has_working_exporter)

    def _still_has_no_metrics(self, name: str) -> bool:
        if name not in self._nodes:
            return False
        context = self.context(name)
        return not context or bool(context.diagnosis.problems & {*NO_METRICS_CODES, Code.UNDECIDED})

    def _gaps(self) -> tuple[Finding, ...]:
        coverage = (self._coverage,) if isinstance(self._coverage, Finding) else ()
        return (*self._inventory.findings, *coverage, *self._ledger_trouble)

    def _tell(
        self, name: str | None, before: tuple[Finding, ...], after: tuple[Finding, ...]
    ) -> None:
        if before != after:
            for event in changes(name, before, after):
                self._emit(event)
