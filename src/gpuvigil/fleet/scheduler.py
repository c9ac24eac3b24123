"""Runs the sweeps: each node is checked once in each interval, at its own moment."""

import asyncio
import time
from collections.abc import Callable

from gpuvigil.config.fleet import Config
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.monitoring.prometheus_coverage import exported_uuids
from gpuvigil.fleet.agent_poller import AgentPoller
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.collector import Collector
from gpuvigil.fleet.nodes import FleetNodes

# Memory and Prometheus are asked once in this many sweeps: by default once a minute.
_SLOW_SWEEPS = 4
# Waking up costs more than a check does, so nodes are started a few at a time.
_BATCHES = 50


class Scheduler:
    def __init__(
        self,
        platform: Restarter,
        nodes: FleetNodes,
        collector: Collector,
        config: Config,
        after_sweep: Callable[[], None],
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
        self._checks: dict[str, asyncio.Task[bool]] = {}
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
        self._checks = {name: it for name, it in self._checks.items() if name in states}
        fleet = list(states.items())
        for position, (name, state) in enumerate(fleet):
            early = began + interval * position / len(fleet) - self._now()
            if early > interval / _BATCHES:
                await asyncio.sleep(early)
            # A node that hangs delays neither the other nodes nor the next sweep.
            if name not in self._checks or self._checks[name].done():
                self._checks[name] = tasks.create_task(self._collector.check(state))
        tasks.create_task(self._finish([it for it in self._checks.values() if not it.done()]))
        await asyncio.sleep(began + interval - self._now())

    async def _finish(self, checks: list[asyncio.Task[bool]]) -> None:
        if checks:
            await asyncio.wait(checks)
        self._nodes.sweeps += 1
        self.last_sweep, self._swept_at = time.time(), self._now()
        self._after_sweep()

    async def _ask_memory_and_prometheus(self) -> None:
        states = self._nodes.states
        await asyncio.sleep(self._interval)
        while True:
            used = await self._platform.memory()
            for name, state in states.items():
                state.note_memory(used.get(name), self._now())
            if self._query_coverage:
                latest = (it.context.diagnosis for it in states.values() if it.context)
                self._nodes.coverage = await self._query_coverage(exported_uuids(latest))
            await asyncio.sleep(_SLOW_SWEEPS * self._interval)
