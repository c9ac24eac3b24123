"""Limits how many requests to nodes are open at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from gpuvigil.core.model.findings import Code
from gpuvigil.core.monitoring.scrape_state import ScrapeState
from gpuvigil.node.sockets import most_files

_SPARE_FILES = 32
_MAY_STALL = (Code.EXPORTER_HUNG, Code.NO_ACCESS)


class RequestLimiter:
    """Nodes that timed out at their last check share half of the slots. The rest stay free."""

    def __init__(self, concurrency: int, files_in_use: int = 0) -> None:
        # A host with IPv4 and IPv6 addresses can take two sockets while it connects.
        self.count = max(1, min(concurrency, (most_files() - files_in_use - _SPARE_FILES) // 2))
        self._all = asyncio.Semaphore(self.count)
        self._slow = asyncio.Semaphore(max(1, self.count // 2))

    def take(self, scrapes: ScrapeState) -> AbstractAsyncContextManager[None]:
        has_stalled = scrapes.no_metrics and scrapes.no_metrics.symptom.code in _MAY_STALL
        return self._take_slow() if has_stalled else self._all

    @asynccontextmanager
    async def _take_slow(self) -> AsyncIterator[None]:
        async with self._slow, self._all:
            yield
