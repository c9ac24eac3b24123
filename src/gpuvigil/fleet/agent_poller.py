"""Keeps a long poll open to each agent, so that a new fault arrives at once."""

import asyncio
from collections.abc import Callable, Set

from gpuvigil.core.interfaces import LongPoll, Platform
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.inventory import Agent
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.monitoring.scrape_state import agent_of
from gpuvigil.formats.agent_report import LONGEST_WAIT
from gpuvigil.node.sockets import most_files

# An agent whose report changes all the time must not use all our CPU.
_LEAST_PAUSE = 0.05
_FIRST_RETRY = 0.25

OnAnswer = Callable[[NodeState, ReceivedReport | AgentUnreachable | None], None]


def most_long_polls() -> int:
    """Return how many long polls may be open. Each keeps a file descriptor."""
    return max(most_files() // 4, most_files() * 3 // 4 - 1024)


def most_kept_connections() -> int:
    """Return how many connections to exporters may stay open between sweeps."""
    return most_files() // 8


class AgentPoller:
    def __init__(
        self, platform: Platform, tasks: asyncio.TaskGroup, interval: float, on_answer: OnAnswer
    ) -> None:
        self._platform = platform
        self._tasks = tasks
        self._interval = interval
        self._on_answer = on_answer
        self._open: dict[str, tuple[Agent, asyncio.Task[None]]] = {}
        self._without_room: dict[str, Agent] = {}
        self._most = most_long_polls()

    def has_no_room_for(self, name: str) -> bool:
        """Return whether the node has no long poll. Its agent is then asked at each check."""
        return name in self._without_room

    def follow(self, known: NodeState) -> None:
        """Start or stop the long poll, to match the agent that the node has now."""
        name, agent = known.node.name, agent_of(known.node, known.scrapes)
        if name in self._open and self._open[name][1].done():
            del self._open[name]
        before = self._open[name][0] if name in self._open else self._without_room.get(name)
        if agent == before:
            return
        self._drop(name)
        if before:
            self._on_answer(known, None)
        if agent and len(self._open) >= self._most:
            self._without_room[name] = agent
        elif agent:
            listening = self._listen(known, known.node.machine, agent)
            self._open[name] = agent, self._tasks.create_task(listening)

    def keep_only(self, names: Set[str]) -> None:
        for name in {*self._open, *self._without_room} - names:
            self._drop(name)

    def _drop(self, name: str) -> None:
        self._without_room.pop(name, None)
        if name in self._open:
            self._open.pop(name)[1].cancel()

    async def _listen(self, known: NodeState, machine: str, agent: Agent) -> None:
        """It ends when another machine gets the node's name."""
        long_poll, pause = None, 0.0
        while True:
            agent_answer = await self._platform.fetch_report(known.node, agent, long_poll)
            if known.node.machine != machine:
                return
            self._on_answer(known, agent_answer)
            if isinstance(agent_answer, ReceivedReport):
                wait = min(2 * self._interval, LONGEST_WAIT)
                long_poll, pause = LongPoll(agent_answer.report.sequence, wait), _LEAST_PAUSE
            else:
                long_poll, pause = None, min(max(2 * pause, _FIRST_RETRY), self._interval)
            await asyncio.sleep(pause)
