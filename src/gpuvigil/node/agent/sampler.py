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
from gpuvigil.node.agent.nvml_access import Permit, Permits
from gpuvigil.node.agent.sample_cache import Board
from gpuvigil.node.agent.workers import MOST_STUCK, Crew, Worker
from gpuvigil.node.nvml.messages import (
    Alarm,
    Counted,
    Done,
    Ended,
    Reaching,
    Reading,
    Round,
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
class Plan:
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

    def on_alarm(self, alarm: Alarm) -> None: ...


class Sampler:
    def __init__(
        self, plan: Plan, board: Board, crew: Crew, permits: Permits, listener: Listener
    ) -> None:
        self._plan, self._board, self._crew = plan, board, crew
        self._permits, self._listener = permits, listener
        self._now = asyncio.get_running_loop().time
        self._nudge = asyncio.Event()
        self._nudged_at = self._due = self._retry = 0.0
        self._library: str | None = None

    def nudge(self, urgently: bool = False) -> None:
        """Sample now. Where that takes a new session, which could block a reset, only if urgent."""
        if urgently or not self._board.is_brief:
            self._nudge.set()

    async def run(self) -> None:
        while True:
            permit = self._permits.now()
            self._board.note_module(permit.module)
            self._darken(*permit.bar or (DriverState.STARTING, ""))
            self._library, self._retry = None, 0.0
            async with asyncio.TaskGroup() as tasks:
                lanes = () if permit.bar else (self._sample_all, self._try_suspects)
                running = [tasks.create_task(lane(permit)) for lane in lanes]
                while self._permits.now() == permit:  # noqa: ASYNC110 (files send no event)
                    await asyncio.sleep(_TICK)
                for task in running:
                    task.cancel()

    async def _sample_all(self, permit: Permit) -> None:
        while True:
            if len(self._crew.leaving) >= MOST_STUCK:
                await asyncio.sleep(_TICK)
            elif ended := await self._with_any_library(permit):
                self._darken(ended.state, ended.detail)
                longest = min(_LONGEST_RETRY, max(self._plan.interval, _FIRST_RETRY))
                self._retry = min(max(2 * self._retry, _FIRST_RETRY), longest)
                await asyncio.sleep(self._retry)

    async def _with_any_library(self, permit: Permit) -> Ended | None:
        plan = self._plan
        found = driver.libraries(plan.host_root, plan.driver_root, permit.module or driver.Module())
        told = Ended(DriverState.NO_LIBRARY, f"there is no {driver.LIBRARY} in {plan.driver_root}")
        for library in sorted(found, key=lambda it: it != self._library):
            ended = await self._session(library, permit)
            if not ended or ended.state not in _WRONG_LIBRARY:
                return ended
            told = told if told.state is DriverState.MISMATCH else ended
        return told

    async def _session(self, library: str, permit: Permit) -> Ended | None:
        """None if the next one may start at once."""
        async with self._worker(library, permit, self._plan.events) as worker:
            if not isinstance(worker, Worker):
                await asyncio.sleep(_TICK)
                return worker
            for rounds in count(1):
                self._due = self._now() + self._plan.interval
                self._nudge.clear()
                order, first = Round(skip=self._board.suspects), rounds == 1
                if ended := await self._round(worker, order, first):
                    return self._after_trouble(worker, ended, first)
                self._after_round(library, permit)
                if self._board.is_brief:
                    break
                await self._rest()
                if rounds >= _ROUNDS_BEFORE_RENEWAL and self._listener.wants_a_new_session:
                    return None
        await self._rest()
        return None

    def _after_round(self, library: str, permit: Permit) -> None:
        plan, self._library, self._retry = self._plan, library, 0.0
        self._permits.note_library(library)
        self._board.note_round(self._now())
        self._listener.on_change()
        is_brief = plan.briefly or permit.briefly or self._listener.wants_brief_sessions
        self._board.note_sessions(is_brief, plan.max_age(is_brief))
        self._listener.on_change()

    def _after_trouble(self, worker: Worker, ended: Ended, first: bool) -> Ended | None:
        if worker.reaching is not None:
            self._blame(worker.reaching, ended)
            return None
        # One death is no reason to withhold values that are still new.
        return None if ended.state is DriverState.FAILED and not first else ended

    async def _try_suspects(self, permit: Permit) -> None:
        while True:
            await asyncio.sleep(min(self._plan.interval, _LONGEST_RETRY))
            for index in self._board.suspects:
                held = [leaver.worker.reaching for leaver in self._crew.leaving]
                # The last place is kept for the worker that samples all the others.
                if not self._library or index in held or len(held) >= MOST_STUCK - 2:
                    continue
                async with self._worker(self._library, permit, events=False) as worker:
                    if not isinstance(worker, Worker):
                        break
                    ended = await self._round(worker, Round(only=index), first=True)
                    if ended and worker.reaching is not None:
                        self._blame(index, ended)

    @asynccontextmanager
    async def _worker(
        self, library: str, permit: Permit, events: bool
    ) -> AsyncIterator[Worker | Ended | None]:
        """None if a pause is just beginning."""
        plan = self._plan
        setup = Setup(library, plan.sources, events, str(plan.host_root) if plan.shares else None)
        worker: Worker | Ended | None
        try:
            worker = self._crew.hire(
                setup, self._listener.on_alarm, lambda: self._permits.now() == permit
            )
        except OSError as error:
            worker = Ended(DriverState.FAILED, f"no worker can be started: {error.strerror}")
        try:
            yield worker
        finally:
            if isinstance(worker, Worker):
                self._crew.dismiss(worker)

    async def _round(self, worker: Worker, order: Round, first: bool) -> Ended | None:
        deadline = self._plan.first_deadline if first else self._plan.deadline
        worker.send(order)
        while True:
            try:
                async with asyncio.timeout(deadline):
                    answer = await worker.answer()
            except TimeoutError:
                self._board.restarts["hung"] += 1
                return Ended(DriverState.HUNG, f"NVML did not answer within {span(deadline)}")
            match answer:
                case Counted():
                    self._board.note_count(answer)
                case Reaching():
                    worker.reaching = answer.index
                case Reading():
                    worker.reaching = None
                    self._board.note_reading(answer, self._now())
                    self._listener.on_reading(answer)
                case Done():
                    return None
                case Ended():
                    worker.reaching = None
                    self._board.restarts["nvml-error"] += 1
                    return answer
                case None:
                    self._board.restarts["crashed"] += 1
                    return Ended(DriverState.FAILED, "the worker died inside NVML")

    async def _rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._due):
                await self._nudge.wait()
                await asyncio.sleep(self._nudged_at + _BETWEEN_NUDGES - self._now())
                self._nudged_at = self._now()

    def _blame(self, index: int, ended: Ended) -> None:
        health = Health.HUNG if ended.state is DriverState.HUNG else Health.FAILED
        self._board.note_suspect(index, health, ended.detail)
        self._listener.on_change()

    def _darken(self, state: DriverState, detail: str) -> None:
        self._board.darken(state, detail, self._now())
        self._listener.on_change()
