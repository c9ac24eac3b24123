"""Look at every node until it is decided."""

import asyncio
import resource
from collections.abc import Awaitable, Callable, Sequence

from gpuvigil.core.diagnosis import Diagnosis, diagnose, next_look
from gpuvigil.core.history import History, observe
from gpuvigil.core.inventory import Exporter, Node, SavedPage
from gpuvigil.core.policy import Policy
from gpuvigil.core.scrape import Failure, Page, Scrape

DEFAULT_CONCURRENCY = 128
_SPARE_FILES = 32

Scraper = Callable[[Exporter], Awaitable[Page | Failure]]


class Audit:
    """`diagnoses` is good at any moment, also after `run` was cancelled. Time is the loop's."""

    def __init__(
        self,
        nodes: Sequence[Node],
        scraper: Scraper,
        policy: Policy,
        concurrency: int = DEFAULT_CONCURRENCY,
    ) -> None:
        self.nodes = nodes
        self.decided = 0
        self._scraper = scraper
        self._policy = policy
        self._slots = asyncio.Semaphore(_within_file_limit(concurrency))
        self._histories = {node.name: self._first_history(node) for node in nodes}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for node in self.nodes:
                tasks.create_task(self._follow(node))

    def diagnoses(self) -> list[Diagnosis]:
        return [diagnose(node, self._histories[node.name], self._policy) for node in self.nodes]

    def _first_history(self, node: Node) -> History:
        if isinstance(node.source, SavedPage):
            return observe(History(), Scrape(0, 0, node.source.result), node, self._policy)
        return History()

    async def _follow(self, node: Node) -> None:
        now = asyncio.get_running_loop().time
        history = self._histories[node.name]
        while (due := next_look(node, history, self._policy, now())) is not None:
            assert isinstance(node.source, Exporter)
            await asyncio.sleep(due - now())
            async with self._slots:
                started = now()
                result = await self._scraper(node.source)
            history = observe(history, Scrape(started, now(), result), node, self._policy)
            self._histories[node.name] = history
        self.decided += 1


def _within_file_limit(concurrency: int) -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return concurrency
    # A host with IPv4 and IPv6 addresses can take two sockets while it connects.
    return max(1, min(concurrency, (limit - _SPARE_FILES) // 2))
