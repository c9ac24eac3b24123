"""The workers. One that is dismissed is asked to end, then killed, and never waited for."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import msgspec

from gpuvigil.core.errors import PlatformError
from gpuvigil.node.nvml.messages import Answer, NvmlEvent, SampleRequest, Setup
from gpuvigil.node.state import StateFolder, is_in_place

MOST_STUCK = 4
# Killing a process in the middle of a call has frozen GPUs, so it gets time to end by itself.
GRACE = 3.0
_POLL = 0.05
_MESSAGES = msgspec.json.Decoder(Answer | NvmlEvent)


class Worker:
    def __init__(
        self, setup: Setup, lock: IO[str] | None, on_nvml_event: Callable[[NvmlEvent], None]
    ) -> None:
        self.reaching: int | None = None
        """The GPU that it is busy with."""
        self.lock = lock
        self._on_nvml_event = on_nvml_event
        self._answers = asyncio.Queue[Answer | None]()
        self._rest = b""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuvigil.node.nvml.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[lock.fileno()] if lock else [],
            start_new_session=True,
        )
        assert self.process.stdin
        assert self.process.stdout
        self._orders, self._out = self.process.stdin, self.process.stdout
        asyncio.get_running_loop().add_reader(self._out, self._read)
        self.send(setup)

    def send(self, order: Setup | SampleRequest) -> None:
        with suppress(BrokenPipeError):
            self._orders.write(msgspec.json.encode(order) + b"\n")

    async def answer(self) -> Answer | None:
        """None if it has died."""
        return await self._answers.get()

    def ask_to_end(self) -> None:
        asyncio.get_running_loop().remove_reader(self._out)
        self._orders.close()
        self._out.close()

    def has_ended(self) -> bool:
        if self.process.poll() is None:
            return False
        if self.lock:
            self.lock.close()
        return True

    def _read(self) -> None:
        data = os.read(self._out.fileno(), 1 << 16)
        *lines, self._rest = (self._rest + data).split(b"\n")
        for message in map(_MESSAGES.decode, lines):
            if isinstance(message, NvmlEvent):
                self._on_nvml_event(message)
            else:
                self._answers.put_nowait(message)
        if not data:
            asyncio.get_running_loop().remove_reader(self._out)
            self._answers.put_nowait(None)
            self._on_nvml_event(NvmlEvent())


@dataclass
class TerminatingWorker:
    worker: Worker
    asked_at: float
    killed_at: float | None = None


class WorkerPool:
    def __init__(self, state: StateFolder) -> None:
        self.working: list[Worker] = []
        self.leaving: list[TerminatingWorker] = []
        self._state = state
        self._now = asyncio.get_running_loop().time
        self._has_terminating = asyncio.Event()

    @property
    def stuck(self) -> list[TerminatingWorker]:
        return [terminating for terminating in self.leaving if terminating.killed_at is not None]

    def hire(
        self,
        setup: Setup,
        on_nvml_event: Callable[[NvmlEvent], None],
        may_start: Callable[[], bool],
    ) -> Worker | None:
        """`may_start` is asked under the lock, so that no `pause` can return in between.

        Raises OSError if no process can be started.
        """
        lock = None
        try:
            with suppress(PlatformError):
                lock = self._state.share_nvml_lock()
            if may_start():
                self.working.append(worker := Worker(setup, lock, on_nvml_event))
                lock = None
                return worker
        except BlockingIOError:
            pass
        finally:
            if lock:
                lock.close()
        return None

    def renew_locks(self) -> None:
        """If the state folder was deleted, `pause` would find a new lock that nobody holds."""
        for worker in (*self.working, *(terminating.worker for terminating in self.leaving)):
            if not (worker.lock and is_in_place(worker.lock)):
                with suppress(PlatformError, BlockingIOError):
                    old, worker.lock = worker.lock, self._state.share_nvml_lock()
                    if old:
                        old.close()

    def dismiss(self, worker: Worker) -> None:
        self.working.remove(worker)
        worker.ask_to_end()
        self.leaving.append(TerminatingWorker(worker, self._now()))
        self._has_terminating.set()

    async def run(self) -> None:
        while True:
            await self._has_terminating.wait()
            await asyncio.sleep(_POLL if len(self.stuck) < len(self.leaving) else 4 * _POLL)
            self._see_off()

    async def close(self) -> None:
        give_up = self._now() + GRACE + 1
        while self.leaving and self._now() < give_up:
            await asyncio.sleep(_POLL)
            self._see_off()

    def _see_off(self) -> None:
        self.leaving = [
            terminating for terminating in self.leaving if not terminating.worker.has_ended()
        ]
        for terminating in self.leaving:
            if terminating.killed_at is None and self._now() - terminating.asked_at > GRACE:
                terminating.worker.process.send_signal(signal.SIGKILL)
                terminating.killed_at = self._now()
        if not self.leaving:
            self._has_terminating.clear()
