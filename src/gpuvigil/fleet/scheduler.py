"""Runs the sweeps: each node is checked once in each interval, at its own moment."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from gpuvigil.config.fleet import Config
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.monitoring.prometheus_coverage import exported_uuids
from gpuvigil.fleet.agent_poller import AgentPoller
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.collector import Collector
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.fleet.turns import in_turns

# Memory and Prometheus are asked once in this many sweeps: by default once a minute.
_SLOW_SWEEPS = 4
# Waking up costs more than a check does, so nodes are started a few at a time.
_BATCHES, _LARGEST_BATCH = 50, 40


class Scheduler:
    def __init__(
        self,
        platform: Restarter,
        nodes: FleetNodes,
        collector: Collector,
        config: Config,
        after_sweep: Callable[[], Awaitable[None]],
        query_coverage: CoverageQuery | None,
    ) -> None:
        self.last_sweep: float | None = None
        """When the last sweep ended, as a Unix time."""
        self._platform = platform
        self._nodes = nodes
        self._collector = collector
        self._interval, self._timeout = config.watch.interval, config.detection.timeout
        self._after_sweep = after_sweep
        self._query_coverage = query_coverage
        self._now = asyncio.get_running_loop().time
        self._checks: dict[NodeState, asyncio.Task[None]] = {}
        self._swept_at = self._now()

    @property
    def is_alive(self) -> bool:
        """Whether sweeps still end. It allows for a sweep in which every exporter hangs."""
        rounds = 1 + len(self._nodes.states) / self._collector.limiter.count
        return self._now() - self._swept_at < 3 * self._interval + 6 * rounds * self._timeout

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            poller = self._collector.poller = AgentPoller(
                self._platform, tasks, self._interval, self._nodes.note_agent_answer
            )
            tasks.create_task(self._ask_memory_and_prometheus())
            while True:
                await self._sweep(tasks, poller)

    async def _sweep(self, tasks: asyncio.TaskGroup, poller: AgentPoller) -> None:
        began, interval, states = self._now(), self._interval, self._nodes.states
        await self._nodes.take_inventory()
        poller.keep_only(states.keys())
        fleet = list(states.values())
        least_sleep = interval / max(_BATCHES, len(fleet) / _LARGEST_BATCH)
        for position, state in enumerate(fleet):
            early = began + interval * position / len(fleet) - self._now()
            if early > least_sleep or position % _LARGEST_BATCH == _LARGEST_BATCH - 1:
                await asyncio.sleep(early)
            # A node that hangs delays neither the other nodes nor the next sweep.
            if state not in self._checks:
                self._checks[state] = tasks.create_task(self._check(state))
        tasks.create_task(self._finish([*self._checks.values()]))
        await asyncio.sleep(began + interval - self._now())

    async def _check(self, state: NodeState) -> None:
        try:
            await self._collector.check(state)
        finally:
            del self._checks[state]

    async def _finish(self, checks: list[asyncio.Task[None]]) -> None:
        if checks:
            await asyncio.wait(checks)
        self._nodes.sweeps += 1
        self.last_sweep, self._swept_at = time.time(), self._now()
        await self._after_sweep()

    async def _ask_memory_and_prometheus(self) -> None:
        states = self._nodes.states
        await asyncio.sleep(self._interval)
        while True:
            used = await self._platform.memory()
            async for batch in in_turns(states.items()):
                for name, state in batch:
                    state.note_memory(used.get(name), self._now())
            if self._query_coverage:
                latest = (it.context.diagnosis for it in states.values() if it.context)
                self._nodes.coverage = await self._query_coverage(exported_uuids(latest))
            await asyncio.sleep(_SLOW_SWEEPS * self._interval)
