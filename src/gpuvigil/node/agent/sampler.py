"""Keeps samples coming, whatever the driver does.

One worker samples all GPUs in turn. A GPU on which it hangs or crashes becomes a suspect: the next
worker leaves it out, and it is tried by a worker of its own until it answers.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Protocol

from gpuvigil.core.model.agent_report import DriverState, Health
from gpuvigil.core.text import span
from gpuvigil.node import driver
from gpuvigil.node.agent.nvml_access import NvmlAccess, NvmlPermission
from gpuvigil.node.agent.sample_cache import SampleCache
from gpuvigil.node.agent.workers import MOST_STUCK, Worker, WorkerPool
from gpuvigil.node.nvml.messages import (
    Counted,
    Done,
    Ended,
    GpuReadStarted,
    NvmlEvent,
    Reading,
    SampleRequest,
    Setup,
    Source,
)

_TICK = 0.2
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 10.0
_BETWEEN_NUDGES = 0.5
_ROUNDS_BEFORE_RENEWAL = 4
# Without persistence mode, a GPU takes seconds to come up. And Python has to start.
_FIRST_DEADLINES, _START_UP = 3, 2.0
_WRONG_LIBRARY = (DriverState.NO_LIBRARY, DriverState.MISMATCH)


@dataclass(frozen=True)
class SamplingConfig:
    sources: tuple[Source, ...]
    interval: float
    deadline: float
    host_root: Path
    driver_root: Path | None
    events: bool
    briefly: bool
    shares: bool = False

    @property
    def first_deadline(self) -> float:
        return _FIRST_DEADLINES * self.deadline + _START_UP

    def max_age(self, briefly: bool) -> float:
        """Long enough for one GPU to hang, and for a new worker to sample the others."""
        return self.interval + self.deadline + (self.first_deadline if briefly else self.deadline)


class Listener(Protocol):
    @property
    def wants_brief_sessions(self) -> bool: ...

    @property
    def wants_a_new_session(self) -> bool: ...

    def on_change(self) -> None: ...

    def on_reading(self, reading: Reading) -> None: ...

    def on_nvml_event(self, nvml_event: NvmlEvent) -> None: ...


class Sampler:
    def __init__(
        self,
        plan: SamplingConfig,
        sample_cache: SampleCache,
        pool: WorkerPool,
        nvml_access: NvmlAccess,
        listener: Listener,
    ) -> None:
        self._plan, self._sample_cache, self._pool = plan, sample_cache, pool
        self._nvml_access, self._listener = nvml_access, listener
        self._now = asyncio.get_running_loop().time
        self._nudge = asyncio.Event()
        self._nudged_at = self._due = self._retry = 0.0
        self._library: str | None = None

    def nudge(self, urgently: bool = False) -> None:
        """Sample now. Where that takes a new session, which could block a reset, only if urgent."""
        if urgently or not self._sample_cache.is_brief:
            self._nudge.set()

    async def run(self) -> None:
        while True:
            permission = self._nvml_access.now()
            self._sample_cache.note_module(permission.module)
            self._darken(*permission.bar or (DriverState.STARTING, ""))
            self._library, self._retry = None, 0.0
            async with asyncio.TaskGroup() as tasks:
                lanes = () if permission.bar else (self._sample_all, self._try_suspects)
                running = [tasks.create_task(lane(permission)) for lane in lanes]
                while self._nvml_access.now() == permission:  # noqa: ASYNC110 (files send no event)
                    await asyncio.sleep(_TICK)
                for task in running:
                    task.cancel()

    async def _sample_all(self, permission: NvmlPermission) -> None:
        while True:
            if len(self._pool.leaving) >= MOST_STUCK:
                await asyncio.sleep(_TICK)
            elif ended := await self._with_any_library(permission):
                self._darken(ended.state, ended.detail)
                longest = min(_LONGEST_RETRY, max(self._plan.interval, _FIRST_RETRY))
                self._retry = min(max(2 * self._retry, _FIRST_RETRY), longest)
                await asyncio.sleep(self._retry)

    async def _with_any_library(self, permission: NvmlPermission) -> Ended | None:
        plan = self._plan
        found = driver.libraries(
            plan.host_root, plan.driver_root, permission.module or driver.Module()
        )
        told = Ended(DriverState.NO_LIBRARY, f"there is no {driver.LIBRARY} in {plan.driver_root}")
        for library in sorted(found, key=lambda it: it != self._library):
            ended = await self._session(library, permission)
            if not ended or ended.state not in _WRONG_LIBRARY:
                return ended
            told = told if told.state is DriverState.MISMATCH else ended
        return told

    async def _session(self, library: str, permission: NvmlPermission) -> Ended | None:
        """None if the next one may start at once."""
        async with self._worker(library, permission, self._plan.events) as worker:
            if not isinstance(worker, Worker):
                await asyncio.sleep(_TICK)
                return worker
            for rounds in count(1):
                self._due = self._now() + self._plan.interval
                self._nudge.clear()
                order, first = SampleRequest(skip=self._sample_cache.suspects), rounds == 1
                if ended := await self._round(worker, order, first):
                    return self._after_trouble(worker, ended, first)
                self._after_round(library, permission)
                if self._sample_cache.is_brief:
                    break
                await self._rest()
                if rounds >= _ROUNDS_BEFORE_RENEWAL and self._listener.wants_a_new_session:
                    return None
        await self._rest()
        return None

    def _after_round(self, library: str, permission: NvmlPermission) -> None:
        plan, self._library, self._retry = self._plan, library, 0.0
        self._nvml_access.note_library(library)
        self._sample_cache.note_round(self._now())
        self._listener.on_change()
        is_brief = plan.briefly or permission.briefly or self._listener.wants_brief_sessions
        self._sample_cache.note_sessions(is_brief, plan.max_age(is_brief))
        self._listener.on_change()

    def _after_trouble(self, worker: Worker, ended: Ended, first: bool) -> Ended | None:
        if worker.reaching is not None:
            self._blame(worker.reaching, ended)
            return None
        # One death is no reason to withhold values that are still new.
        return None if ended.state is DriverState.FAILED and not first else ended

    async def _try_suspects(self, permission: NvmlPermission) -> None:
        while True:
            await asyncio.sleep(min(self._plan.interval, _LONGEST_RETRY))
            for index in self._sample_cache.suspects:
                held = [terminating.worker.reaching for terminating in self._pool.leaving]
                # The last place is kept for the worker that samples all the others.
                if not self._library or index in held or len(held) >= MOST_STUCK - 2:
                    continue
                async with self._worker(self._library, permission, events=False) as worker:
                    if not isinstance(worker, Worker):
                        break
                    ended = await self._round(worker, SampleRequest(only=index), first=True)
                    if ended and worker.reaching is not None:
                        self._blame(index, ended)

    @asynccontextmanager
    async def _worker(
        self, library: str, permission: NvmlPermission, events: bool
    ) -> AsyncIterator[Worker | Ended | None]:
        """None if a pause is just beginning."""
        plan = self._plan
        setup = Setup(library, plan.sources, events, str(plan.host_root) if plan.shares else None)
        worker: Worker | Ended | None
        try:
            worker = self._pool.hire(
                setup, self._listener.on_nvml_event, lambda: self._nvml_access.now() == permission
            )
        except OSError as error:
            worker = Ended(DriverState.FAILED, f"no worker can be started: {error.strerror}")
        try:
            yield worker
        finally:
            if isinstance(worker, Worker):
                self._pool.dismiss(worker)

    async def _round(self, worker: Worker, order: SampleRequest, first: bool) -> Ended | None:
        deadline = self._plan.first_deadline if first else self._plan.deadline
        worker.send(order)
        while True:
            try:
                async with asyncio.timeout(deadline):
                    answer = await worker.answer()
            except TimeoutError:
                self._sample_cache.restarts["hung"] += 1
                return Ended(DriverState.HUNG, f"NVML did not answer within {span(deadline)}")
            match answer:
                case Counted():
                    self._sample_cache.note_count(answer)
                case GpuReadStarted():
                    worker.reaching = answer.index
                case Reading():
                    worker.reaching = None
                    self._sample_cache.note_reading(answer, self._now())
                    self._listener.on_reading(answer)
                case Done():
                    return None
                case Ended():
                    worker.reaching = None
                    self._sample_cache.restarts["nvml-error"] += 1
                    return answer
                case None:
                    self._sample_cache.restarts["crashed"] += 1
                    return Ended(DriverState.FAILED, "the worker died inside NVML")

    async def _rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._due):
                await self._nudge.wait()
                await asyncio.sleep(self._nudged_at + _BETWEEN_NUDGES - self._now())
                self._nudged_at = self._now()

    def _blame(self, index: int, ended: Ended) -> None:
        health = Health.HUNG if ended.state is DriverState.HUNG else Health.FAILED
        self._sample_cache.note_suspect(index, health, ended.detail)
        self._listener.on_change()

    def _darken(self, state: DriverState, detail: str) -> None:
        self._sample_cache.darken(state, detail, self._now())
        self._listener.on_change()
