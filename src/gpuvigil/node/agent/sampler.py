"""Samples the GPUs through worker processes, and goes on when the driver hangs or crashes.

One worker samples all GPUs in turn. A GPU on which it hangs or crashes becomes a suspect: the next
worker skips it, and a separate worker retries it until it answers.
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
from gpuvigil.node.agent.metrics.missing_fields import MissingFieldLog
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
_BETWEEN_EARLY_SAMPLES = 0.5
_ROUNDS_BEFORE_RENEWAL = 4
# Without persistence mode, a GPU takes seconds to start. Python also needs time.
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
        """Return how long a value is served. It allows for one hang and a new worker."""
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
        self._sample_wanted = asyncio.Event()
        self._sampled_early_at = self._due = self._retry = 0.0
        self._library: str | None = None
        self._missing_fields = MissingFieldLog(plan.sources)

    def sample_now(self, urgently: bool = False) -> None:
        """Sample now. If that needs a new NVML session, which can block a reset, only if urgent."""
        if urgently or not self._sample_cache.is_brief:
            self._sample_wanted.set()

    async def run(self) -> None:
        while True:
            permission = self._nvml_access.now()
            self._sample_cache.note_module(permission.module)
            self._drop_values(*permission.blocker or (DriverState.STARTING, ""))
            self._library, self._retry = None, 0.0
            async with asyncio.TaskGroup() as tasks:
                loops = () if permission.blocker else (self._sample_all, self._try_suspects)
                running = [tasks.create_task(loop(permission)) for loop in loops]
                while self._nvml_access.now() == permission:  # noqa: ASYNC110 (files send no event)
                    await asyncio.sleep(_TICK)
                for task in running:
                    task.cancel()

    async def _sample_all(self, permission: NvmlPermission) -> None:
        while True:
            if len(self._pool.leaving) >= MOST_STUCK:
                await asyncio.sleep(_TICK)
            elif ended := await self._with_any_library(permission):
                self._drop_values(ended.state, ended.detail)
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
        """Run one NVML session. Return None if the next one may start at once."""
        async with self._worker(library, permission, self._plan.events) as worker:
            if not isinstance(worker, Worker):
                await asyncio.sleep(_TICK)
                return worker
            for rounds in count(1):
                self._due = self._now() + self._plan.interval
                self._sample_wanted.clear()
                request, first = SampleRequest(skip=self._sample_cache.suspects), rounds == 1
                if ended := await self._round(worker, request, first):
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
        if worker.current_gpu is not None:
            self._mark_suspect(worker.current_gpu, ended)
            return None
        # One worker crash is no reason to drop values that are still fresh.
        return None if ended.state is DriverState.FAILED and not first else ended

    async def _try_suspects(self, permission: NvmlPermission) -> None:
        while True:
            await asyncio.sleep(min(self._plan.interval, _LONGEST_RETRY))
            for index in self._sample_cache.suspects:
                held = [terminating.worker.current_gpu for terminating in self._pool.leaving]
                # Leave room for the worker that samples all other GPUs.
                if not self._library or index in held or len(held) >= MOST_STUCK - 2:
                    continue
                async with self._worker(self._library, permission, events=False) as worker:
                    if not isinstance(worker, Worker):
                        break
                    ended = await self._round(worker, SampleRequest(only=index), first=True)
                    if ended and worker.current_gpu is not None:
                        self._mark_suspect(index, ended)

    @asynccontextmanager
    async def _worker(
        self, library: str, permission: NvmlPermission, events: bool
    ) -> AsyncIterator[Worker | Ended | None]:
        """Start a worker. Yield None if a pause is just beginning."""
        plan = self._plan
        setup = Setup(library, plan.sources, events, str(plan.host_root) if plan.shares else None)
        worker: Worker | Ended | None
        try:
            worker = self._pool.start_worker(
                setup, self._listener.on_nvml_event, lambda: self._nvml_access.now() == permission
            )
        except OSError as error:
            worker = Ended(DriverState.FAILED, f"no worker can be started: {error.strerror}")
        try:
            yield worker
        finally:
            if isinstance(worker, Worker):
                self._pool.stop_worker(worker)

    async def _round(self, worker: Worker, request: SampleRequest, first: bool) -> Ended | None:
        deadline = self._plan.first_deadline if first else self._plan.deadline
        worker.send(request)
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
                    worker.current_gpu = answer.index
                case Reading():
                    worker.current_gpu = None
                    self._sample_cache.note_reading(answer, self._now())
                    self._missing_fields.note_reading(answer)
                    self._listener.on_reading(answer)
                case Done():
                    self._missing_fields.write()
                    return None
                case Ended():
                    worker.current_gpu = None
                    self._sample_cache.restarts["nvml-error"] += 1
                    return answer
                case None:
                    self._sample_cache.restarts["crashed"] += 1
                    return Ended(DriverState.FAILED, "the worker died inside NVML")

    async def _rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._due):
                await self._sample_wanted.wait()
                await asyncio.sleep(self._sampled_early_at + _BETWEEN_EARLY_SAMPLES - self._now())
                self._sampled_early_at = self._now()

    def _mark_suspect(self, index: int, ended: Ended) -> None:
        health = Health.HUNG if ended.state is DriverState.HUNG else Health.FAILED
        self._sample_cache.note_suspect(index, health, ended.detail)
        self._listener.on_change()

    def _drop_values(self, state: DriverState, detail: str) -> None:
        self._sample_cache.drop_values(state, detail, self._now())
        self._listener.on_change()
