"""Look at every node until it is decided."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence, Set
from datetime import datetime

from msgspec.structs import replace

from gpuvigil.core.health.fault_findings import reported, with_faults
from gpuvigil.core.interfaces import Platform
from gpuvigil.core.model.agent_report import Silence
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Inventory, Node, SavedPage, narrowed
from gpuvigil.core.model.scrape import Failure, Page, Scrape
from gpuvigil.core.monitoring import prometheus_coverage
from gpuvigil.core.monitoring.causes import Testimony, excuse_start, explain, needs_testimony
from gpuvigil.core.monitoring.detection import Policy
from gpuvigil.core.monitoring.diagnosis import Diagnosis, diagnose, next_look
from gpuvigil.core.monitoring.report import Demands, Report, conclude
from gpuvigil.core.monitoring.scrape_state import History, agent_of, heard, observe
from gpuvigil.fleet.request_limiter import DEFAULT_CONCURRENCY, Slots

_CUT_SHORT = Finding(Code.UNDECIDED, "the audit was stopped early", "Let it finish.")

Storage = Callable[[Set[str]], Awaitable[prometheus_coverage.Stored | Finding]]
"""Asks Prometheus about these UUIDs."""


class Audit:
    """`report` is good at any moment, also after `run` was cancelled. Time is the loop's."""

    def __init__(
        self,
        platform: Platform,
        policy: Policy,
        storage: Storage | None = None,
        only: Sequence[str] = (),
        concurrency: int = DEFAULT_CONCURRENCY,
    ) -> None:
        self._platform = platform
        self._policy = policy
        self._storage = storage
        self._only = only
        self._slots = Slots(concurrency)
        self._inventory = Inventory("unknown", "nothing yet", (), (_CUT_SHORT,))
        self._histories: dict[str, History] = {}
        self._testimonies: dict[str, Testimony | None] = {}
        self._stored: prometheus_coverage.Stored | Finding | None = _CUT_SHORT if storage else None
        self._decided = 0

    def progress(self) -> tuple[int, int]:
        """How many nodes are decided, and of how many."""
        return self._decided, len(self._inventory.nodes)

    async def run(self) -> None:
        self._inventory = narrowed(await self._platform.inventory(), self._only)
        async with asyncio.TaskGroup() as tasks:
            for node in self._inventory.nodes:
                tasks.create_task(self._follow(node))
        if self._storage:
            self._stored = await self._storage(
                prometheus_coverage.exported_uuids(self._diagnoses())
            )

    def report(self, demands: Demands, time: datetime) -> Report:
        inventory, diagnoses, stored = self._inventory, self._diagnoses(), self._stored
        if isinstance(stored, prometheus_coverage.Stored):
            diagnoses = [prometheus_coverage.join(diagnosis, stored) for diagnosis in diagnoses]
        elif stored and stored not in inventory.findings:
            inventory = replace(inventory, findings=(*inventory.findings, stored))
        return conclude(inventory, map(excuse_start, diagnoses), demands, time)

    def _diagnoses(self) -> list[Diagnosis]:
        return [*map(self._diagnosis, self._inventory.nodes)]

    def _diagnosis(self, node: Node) -> Diagnosis:
        history = self._history(node)
        said = history.witness.report if history.witness else history.agent_rows
        findings = reported(said.faults, said.unknowns, node.name) if said else ()
        diagnosis = with_faults(diagnose(node, history, self._policy), findings)
        return explain(diagnosis, self._testimonies.get(node.name))

    def _history(self, node: Node) -> History:
        if isinstance(node.source, SavedPage):
            return observe(History(), Scrape(0, 0, node.source.result), node, self._policy)
        return self._histories.get(node.name) or History()

    async def _follow(self, node: Node) -> None:
        now = asyncio.get_running_loop().time
        history = self._history(node)
        while (due := next_look(node, history, self._policy, now())) is not None:
            await asyncio.sleep(due - now())
            async with self._slots.take(history):
                started = now()
                result = await self._platform.scrape(node)
            scrape = Scrape(started, now(), result)
            history = await self._hear(node, history, result)
            history = self._histories[node.name] = observe(history, scrape, node, self._policy)
        if not history.word:
            history = self._histories[node.name] = await self._hear(node, history)
        if needs_testimony(diagnose(node, history, self._policy)) and not history.by_agent:
            async with self._slots.take(history):
                self._testimonies[node.name] = await self._platform.inquire(node)
        self._decided += 1

    async def _hear(
        self, node: Node, history: History, latest: Page | Failure | None = None
    ) -> History:
        agent = agent_of(node, history, latest)
        # Each try at an agent that is not there could cost a whole timeout.
        if not agent or isinstance(history.word, Silence):
            return history
        async with self._slots.take(history):
            word = await self._platform.hear(node, agent)
        return heard(history, word, node, asyncio.get_running_loop().time())
