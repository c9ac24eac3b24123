"""Checks one node: scrapes its exporter, and asks its agent and its hostengine if needed."""

import asyncio

from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.inventory import Agent, Node
from gpuvigil.core.model.scrape import Scrape
from gpuvigil.core.monitoring.causes import needs_diagnostics
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.monitoring.scrape_state import agent_of
from gpuvigil.core.remediation.repair import RepairContext
from gpuvigil.fleet.agent_poller import AgentPoller, most_kept_connections, most_long_polls
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.fleet.request_limiter import RequestLimiter
from gpuvigil.node.server import most_connections


class Collector:
    def __init__(self, platform: Restarter, nodes: FleetNodes, concurrency: int) -> None:
        in_use = most_connections() + most_long_polls() + most_kept_connections()
        self.limiter = RequestLimiter(concurrency, in_use)
        self.poller: AgentPoller | None = None
        """Set while the scheduler runs."""
        self._platform = platform
        self._nodes = nodes
        self._now = asyncio.get_running_loop().time

    async def check_now(self, name: str) -> RepairContext | None:
        """Check the node without any cache. Return None if it is gone. Raises PlatformError."""
        state, listed_at = self._nodes.states.get(name), self._now()
        if not state and self._nodes.inventory.findings:
            raise PlatformError(self._nodes.inventory.findings[0].evidence)
        node = await self._platform.recheck(state.node) if state else None
        if not state or not node:
            return None
        # That count comes from other nodes, which a recheck does not list.
        node = replace(node, higher_count=state.node.higher_count)
        state.note_listing(node, self._nodes.ledger, listed_at)
        if not await self.check(state, thorough=True):
            raise PlatformError("the node changed during the check")
        return state.context

    async def refresh(self, name: str) -> None:
        """Ask the node's agent. If that fails, check the whole node. Raises PlatformError."""
        state = self._nodes.states.get(name)
        if state and self.poller and (agent := agent_of(state.node, state.scrapes)):
            await self._ask_agent(state, state.node, agent)
            if state.scrapes.received:
                return
        await self.check_now(name)

    async def check(self, state: NodeState, thorough: bool = False) -> bool:
        """Check the node. With `thorough`, always ask its agent and its hostengine.

        Return False if the exporter was replaced meanwhile, since the answers are then too old.
        """
        nodes, name, before = self._nodes, state.node.name, state.node

        def is_outdated() -> bool:
            return (
                nodes.states.get(name) is not state
                or state.node.machine != before.machine
                or state.node.restart_targets.run != before.restart_targets.run
            )

        scrape = await self._scrape(state) if state.node.source else None
        agent = agent_of(state.node, state.scrapes, scrape.result if scrape else None)
        has_no_long_poll = self.poller and self.poller.has_no_room_for(name)
        if agent and (thorough or has_no_long_poll or not state.scrapes.agent_answer):
            async with self.limiter.take(state.scrapes):
                await self._ask_agent(state, before, agent)
        if is_outdated():
            return False
        nodes.note_scrape(state, scrape)
        if self.poller:
            self.poller.follow(state)

        diagnosis, diagnostics = nodes.diagnose(state), None
        if (thorough or needs_diagnostics(diagnosis)) and not state.scrapes.by_agent:
            async with self.limiter.take(state.scrapes):
                diagnostics = await self._platform.collect_diagnostics(state.node)
            if is_outdated():
                return False
        nodes.conclude(state, diagnosis, diagnostics)
        return True

    async def _ask_agent(self, state: NodeState, node: Node, agent: Agent) -> None:
        """The answer is dropped if another machine has the name of `node` by then."""
        answer = await self._platform.fetch_report(state.node, agent)
        if state.node.machine == node.machine:
            self._nodes.note_agent_answer(state, answer)

    async def _scrape(self, state: NodeState) -> Scrape:
        node = state.node
        async with self.limiter.take(state.scrapes):
            started = self._now()
            result = await self._platform.scrape(node)
        return Scrape(started, self._now(), result)
