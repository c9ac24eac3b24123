"""Keeps a snapshot of the fleet and the pages made from it. Threads build both, on demand."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from gpuvigil.core.monitoring.report import Report
from gpuvigil.report.cached_page import CachedPage
from gpuvigil.report.metrics import WatchMetrics

Result = TypeVar("Result")

# As multiples of the time that a snapshot and its pages took to build.
_LASTS, _LASTS_AFTER_NEWS = 10, 1
_LONGEST_WAIT = 2.0
_MOST_PAGES = 16


@dataclass(frozen=True)
class FleetSnapshot:
    report: Report
    metrics: WatchMetrics
    pools: Mapping[str, str]
    """The pool of each node that is in one."""


Prepare = Callable[[FleetSnapshot], Awaitable[Callable[[], CachedPage]]]
"""Collects on the event loop what else a page needs, and returns the function that renders it."""


@dataclass
class _Generation:
    number: int
    taken_at: float
    cost: float = 0.0
    snapshot: FleetSnapshot | None = None
    pages: dict[Hashable, asyncio.Task[CachedPage]] = field(default_factory=dict)


class PageCache:
    """A page is never older than the last event before its request, or than `longest_age`."""

    def __init__(
        self, prepare: Callable[[], Awaitable[Callable[[], FleetSnapshot]]], longest_age: float
    ) -> None:
        self._prepare, self._longest_age = prepare, longest_age
        self._now = asyncio.get_running_loop().time
        self._events = 0
        self._latest = _Generation(-1, -math.inf)
        self._renewing = asyncio.Lock()
        # A scrape must not wait behind people's searches.
        self._first, self._others = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def note_event(self) -> None:
        self._events += 1

    async def get(self, key: Hashable, prepare: Prepare, is_urgent: bool = False) -> CachedPage:
        latest = await self._current()
        if not (task := latest.pages.pop(key, None)):
            task = asyncio.create_task(self._build(latest, prepare, is_urgent))
            # All who asked for it may have left when it fails.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        latest.pages[key] = task
        if len(latest.pages) > _MOST_PAGES:
            del latest.pages[next(iter(latest.pages))]
        return await asyncio.shield(task)

    async def _current(self) -> _Generation:
        events, asked_at = self._events, self._now()
        async with self._renewing:
            old = self._latest
            age, lasts = asked_at - old.taken_at, min(_LASTS * old.cost, self._longest_age)
            if old.number >= events and age < lasts:
                return old
            # With many events and many readers, the threads must not run all the time.
            rest = min(_LASTS_AFTER_NEWS * old.cost, _LONGEST_WAIT)
            await asyncio.sleep(max(0, old.taken_at + rest - self._now()))
            new = _Generation(self._events, self._now())
            # Free the old one first. In a large fleet it takes much memory.
            self._latest = old = _Generation(-1, -math.inf)
            new.snapshot = await self._run(new, await self._prepare(), self._first)
            self._latest = new
            return new

    async def _build(self, of: _Generation, prepare: Prepare, is_urgent: bool) -> CachedPage:
        assert of.snapshot
        return await self._run(
            of, await prepare(of.snapshot), self._first if is_urgent else self._others
        )

    async def _run(self, of: _Generation, build: Callable[[], Result], thread: Executor) -> Result:
        def timed() -> Result:
            began = time.thread_time()
            try:
                return build()
            finally:
                of.cost += time.thread_time() - began

        return await asyncio.get_running_loop().run_in_executor(thread, timed)
