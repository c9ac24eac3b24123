"""Manages the NVML worker processes.

Stopping one never blocks: it is asked to exit, then killed.
"""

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
# Killing a process in an NVML call is known to freeze GPUs, so it gets time to exit.
GRACE = 3.0
_POLL = 0.05
_MESSAGES = msgspec.json.Decoder(Answer | NvmlEvent)


class Worker:
    def __init__(
        self, setup: Setup, lock: IO[str] | None, on_nvml_event: Callable[[NvmlEvent], None]
    ) -> None:
        self.current_gpu: int | None = None
        """The index of the GPU that it is reading."""
        self.lock = lock
        self._on_nvml_event = on_nvml_event
        self._answers = asyncio.Queue[Answer | None]()
        self._rest = b""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuvigil.node.nvml"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[lock.fileno()] if lock else [],
            start_new_session=True,
        )
        assert self.process.stdin
        assert self.process.stdout
        self._requests, self._out = self.process.stdin, self.process.stdout
        asyncio.get_running_loop().add_reader(self._out, self._read)
        self.send(setup)

    def send(self, request: Setup | SampleRequest) -> None:
        with suppress(BrokenPipeError):
            self._requests.write(msgspec.json.encode(request) + b"\n")

    async def answer(self) -> Answer | None:
        """Wait for the next answer. None means that the worker has died."""
        return await self._answers.get()

    def ask_to_end(self) -> None:
        asyncio.get_running_loop().remove_reader(self._out)
        self._requests.close()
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

    def start_worker(
        self,
        setup: Setup,
        on_nvml_event: Callable[[NvmlEvent], None],
        may_start: Callable[[], bool],
    ) -> Worker | None:
        """Start a worker, if `may_start` agrees. Raises OSError.

        `may_start` is called under the NVML lock, so `pause` cannot return in between.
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
        """Take the NVML locks again if the state folder was deleted, so that `pause` sees them."""
        for worker in (*self.working, *(terminating.worker for terminating in self.leaving)):
            if not (worker.lock and is_in_place(worker.lock)):
                with suppress(PlatformError, BlockingIOError):
                    old, worker.lock = worker.lock, self._state.share_nvml_lock()
                    if old:
                        old.close()

    def stop_worker(self, worker: Worker) -> None:
        self.working.remove(worker)
        worker.ask_to_end()
        self.leaving.append(TerminatingWorker(worker, self._now()))
        self._has_terminating.set()

    async def run(self) -> None:
        while True:
            await self._has_terminating.wait()
            await asyncio.sleep(_POLL if len(self.stuck) < len(self.leaving) else 4 * _POLL)
            self._reap_and_kill()

    async def close(self) -> None:
        give_up = self._now() + GRACE + 1
        while self.leaving and self._now() < give_up:
            await asyncio.sleep(_POLL)
            self._reap_and_kill()

    def _reap_and_kill(self) -> None:
        self.leaving = [
            terminating for terminating in self.leaving if not terminating.worker.has_ended()
        ]
        for terminating in self.leaving:
            if terminating.killed_at is None and self._now() - terminating.asked_at > GRACE:
                terminating.worker.process.send_signal(signal.SIGKILL)
                terminating.killed_at = self._now()
        if not self.leaving:
            self._has_terminating.clear()
