"""Runs one audit: scrapes every node until its state is decided."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Set
from datetime import datetime

from msgspec.structs import replace

from gpuvigil.config.fleet import Config
from gpuvigil.config.policy import load_policy
from gpuvigil.core.checks.node_checks import NodeChecks, check_rules
from gpuvigil.core.health.fault_findings import RemedyContext, reported, with_faults, with_judgement
from gpuvigil.core.interfaces import Platform
from gpuvigil.core.model.agent_report import AgentUnreachable
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Inventory, Node, SavedPage, narrowed
from gpuvigil.core.model.scrape import Failure, Page, Scrape
from gpuvigil.core.monitoring import prometheus_coverage
from gpuvigil.core.monitoring.causes import Diagnostics, allow_for_start, explain, needs_diagnostics
from gpuvigil.core.monitoring.diagnosis import Diagnosis, diagnose, next_scrape_time
from gpuvigil.core.monitoring.report import Report, conclude
from gpuvigil.core.monitoring.scrape_state import ScrapeState, agent_of, observe, with_agent_answer
from gpuvigil.fleet.checks import FleetChecks
from gpuvigil.fleet.request_limiter import RequestLimiter

_CUT_SHORT = Finding(Code.UNDECIDED, "the audit was stopped early", "Let it finish.")

CoverageQuery = Callable[[Set[str]], Awaitable[prometheus_coverage.PrometheusCoverage | Finding]]
"""Asks Prometheus about these UUIDs."""


class Audit:
    """`report` can be called at any time, also after `run` was cancelled."""

    def __init__(
        self, platform: Platform, config: Config, query_coverage: CoverageQuery | None = None
    ) -> None:
        self._platform = platform
        self._detection = config.detection
        self._requirements = config.requirements
        self._query_coverage = query_coverage
        self._only = config.platform.nodes, config.platform.selector
        policy = load_policy(config.policy)
        self._remedy_context = RemedyContext(policy.xids)
        self._fleet_checks = FleetChecks(check_rules(policy.checks))
        self._checks = defaultdict[str, NodeChecks](
            lambda: NodeChecks(config.detection.check_times, is_audit=True)
        )
        self._limiter = RequestLimiter(config.scrape.concurrency)
        self._inventory = Inventory("unknown", "nothing yet", (), (_CUT_SHORT,))
        self._scrapes_by_node: dict[str, ScrapeState] = {}
        self._diagnostics: dict[str, Diagnostics | None] = {}
        self._coverage: prometheus_coverage.PrometheusCoverage | Finding | None = (
            _CUT_SHORT if query_coverage else None
        )
        self._decided = 0

    def progress(self) -> tuple[int, int]:
        """Return how many nodes are decided, and how many there are."""
        return self._decided, len(self._inventory.nodes)

    async def run(self) -> None:
        self._inventory = narrowed(await self._platform.inventory(), *self._only)
        for node in self._inventory.nodes:
            if isinstance(node.source, SavedPage):
                self._note(node, ScrapeState(), Scrape(0, 0, node.source.result))
        async with asyncio.TaskGroup() as tasks:
            for node in self._inventory.nodes:
                tasks.create_task(self._follow(node))
        if self._query_coverage:
            self._coverage = await self._query_coverage(
                prometheus_coverage.exported_uuids(self._diagnoses())
            )

    def report(self, time: datetime) -> Report:
        inventory, diagnoses, coverage = self._inventory, self._diagnoses(), self._coverage
        if isinstance(coverage, prometheus_coverage.PrometheusCoverage):
            diagnoses = [prometheus_coverage.join(diagnosis, coverage) for diagnosis in diagnoses]
        elif coverage and coverage not in inventory.findings:
            inventory = replace(inventory, findings=(*inventory.findings, coverage))
        return conclude(inventory, map(allow_for_start, diagnoses), self._requirements, time)

    def _diagnoses(self) -> list[Diagnosis]:
        nodes = self._inventory.nodes
        self._fleet_checks.note_inventory(nodes, (), 0)
        for node in nodes:
            self._fleet_checks.note(node, self._checks[node.name], 0)
        return [*map(self._diagnosis, nodes)]

    def _diagnosis(self, node: Node) -> Diagnosis:
        scrapes = self._scrapes(node)
        said = scrapes.received.report if scrapes.received else scrapes.agent_rows
        informed = scrapes.informed(node)
        judgement = self._fleet_checks.judge(informed, self._checks[node.name], 0)
        findings = reported(said, informed, self._remedy_context, judgement) if said else ()
        diagnosis = with_faults(diagnose(node, scrapes, self._detection), findings)
        return explain(with_judgement(diagnosis, judgement), self._diagnostics.get(node.name))

    def _scrapes(self, node: Node) -> ScrapeState:
        return self._scrapes_by_node.get(node.name) or ScrapeState()

    def _note(self, node: Node, scrapes: ScrapeState, scrape: Scrape | None) -> ScrapeState:
        checks = self._checks[node.name]
        checks.note_agent_answer(scrapes.agent_answer)
        if scrape:
            scrapes = observe(scrapes, scrape, node, self._detection)
            frozen_after = self._detection.frozen_after(scrapes.informed(node))
            checks.note_page(node, scrapes, frozen_after, self._fleet_checks.rules)
        self._scrapes_by_node[node.name] = scrapes
        return scrapes

    async def _follow(self, node: Node) -> None:
        now = asyncio.get_running_loop().time
        scrapes = self._scrapes(node)
        while (due := next_scrape_time(node, scrapes, self._detection, now())) is not None:
            await asyncio.sleep(due - now())
            async with self._limiter.take(scrapes):
                started = now()
                result = await self._platform.scrape(node)
            scrape = Scrape(started, now(), result)
            scrapes = self._note(node, await self._fetch_report(node, scrapes, result), scrape)
        if not scrapes.agent_answer:
            scrapes = self._note(node, await self._fetch_report(node, scrapes), None)
        if needs_diagnostics(diagnose(node, scrapes, self._detection)) and not scrapes.by_agent:
            async with self._limiter.take(scrapes):
                self._diagnostics[node.name] = await self._platform.collect_diagnostics(node)
        self._decided += 1

    async def _fetch_report(
        self, node: Node, scrapes: ScrapeState, latest: Page | Failure | None = None
    ) -> ScrapeState:
        agent = agent_of(node, scrapes, latest)
        # Do not ask an unreachable agent again: each try could take a whole timeout.
        if not agent or isinstance(scrapes.agent_answer, AgentUnreachable):
            return scrapes
        async with self._limiter.take(scrapes):
            agent_answer = await self._platform.fetch_report(node, agent)
        return with_agent_answer(scrapes, agent_answer, node, asyncio.get_running_loop().time())
