"""A question kept open to each agent, so that a fault arrives at once."""

import asyncio
from collections.abc import Callable

from gpuvigil.core.interfaces import News, Platform
from gpuvigil.core.model.agent_report import Silence, Witness
from gpuvigil.core.model.inventory import Agent
from gpuvigil.core.monitoring.node_state import Dossier
from gpuvigil.core.monitoring.scrape_state import agent_of
from gpuvigil.formats.agent_report import LONGEST_WAIT
from gpuvigil.node.sockets import most_files

# An agent that always has news must not take all our time.
_BREATHER = 0.05
_FIRST_RETRY = 0.25

OnWord = Callable[[Dossier, Witness | Silence | None], None]


def most_listeners() -> int:
    """Each takes a file for as long as we run."""
    return most_files() // 4


class Listeners:
    def __init__(
        self, platform: Platform, tasks: asyncio.TaskGroup, interval: float, on_word: OnWord
    ) -> None:
        self._platform = platform
        self._tasks = tasks
        self._interval = interval
        self._on_word = on_word
        self._open: dict[str, tuple[Agent, asyncio.Task[None]]] = {}
        self._without_room: dict[str, Agent] = {}
        self._most = most_listeners()

    def has_no_room_for(self, name: str) -> bool:
        """Then its agent must be asked at each look."""
        return name in self._without_room

    def follow(self, known: Dossier) -> None:
        """Listen to the agent that the node has now, if any."""
        name, agent = known.node.name, agent_of(known.node, known.history)
        before = self._open[name][0] if name in self._open else self._without_room.get(name)
        if agent == before:
            return
        self.drop(name)
        if before:
            self._on_word(known, None)
        if agent and len(self._open) >= self._most:
            self._without_room[name] = agent
        elif agent:
            self._open[name] = agent, self._tasks.create_task(self._listen(known, agent))

    def drop(self, name: str) -> None:
        self._without_room.pop(name, None)
        if name in self._open:
            self._open.pop(name)[1].cancel()

    async def _listen(self, known: Dossier, agent: Agent) -> None:
        news, pause = None, 0.0
        while True:
            word = await self._platform.hear(known.node, agent, news)
            self._on_word(known, word)
            if isinstance(word, Witness):
                wait = min(2 * self._interval, LONGEST_WAIT)
                news, pause = News(word.report.sequence, wait), _BREATHER
            else:
                news, pause = None, min(max(2 * pause, _FIRST_RETRY), self._interval)
            await asyncio.sleep(pause)
