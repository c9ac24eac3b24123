"""The agent's worker process, which loads NVML and takes a sample on request."""

import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

import msgspec
import pynvml
from msgspec.structs import replace

from gpuvigil.node.nvml.events import Events
from gpuvigil.node.nvml.gpu import GpuReader
from gpuvigil.node.nvml.messages import (
    Answer,
    Counted,
    Done,
    Ended,
    GpuReadStarted,
    NvmlEvent,
    SampleRequest,
    Setup,
)
from gpuvigil.node.nvml.session import SessionError, session

_LAST_SECONDS = 5.0


class _Pipe:
    """The pipe to the main process. Requests end when it closes or dies, or at SIGTERM."""

    def __init__(self) -> None:
        self.is_open = True
        self._requests = queue.SimpleQueue[bytes]()
        self._lock = threading.Lock()
        # The library may print, and that must not go into the pipe.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        signal.signal(signal.SIGTERM, lambda *_: self._close())
        threading.Thread(target=self._listen, daemon=True).start()

    def requests(self) -> Iterator[bytes]:
        return iter(self._requests.get, b"")

    def tell(self, message: Answer | NvmlEvent) -> None:
        with self._lock, suppress(BrokenPipeError):
            self._out.write(msgspec.json.encode(message) + b"\n")
            self._out.flush()

    def _close(self) -> None:
        self.is_open = False
        self._requests.put(b"")

    def _listen(self) -> None:
        for request in sys.stdin.buffer:
            self._requests.put(request)
        self._close()
        # Nobody else will kill us now, and the main thread may hang in the driver.
        time.sleep(_LAST_SECONDS)
        os._exit(1)


def _serve(setup: Setup, rounds: Iterable[SampleRequest], pipe: _Pipe, events: Events) -> None:
    readers: dict[int, GpuReader] = {}
    for request in rounds:
        count = pynvml.nvmlDeviceGetCount()
        pipe.tell(Counted(count, pynvml.nvmlSystemGetDriverVersion()))
        due = [it for it in range(count) if it not in request.skip and request.only in (None, it)]
        for index in due:
            if index not in readers and pipe.is_open:
                pipe.tell(GpuReadStarted(index))
                readers[index] = GpuReader(index, setup.sources, setup.shares_from)
                readers[index].prime()
        for index in due:
            if not pipe.is_open:
                return
            pipe.tell(GpuReadStarted(index))
            reader = readers[index]
            reading = reader.read()
            if setup.events and reader.identity:
                registered = events.register(reader.handle, reader.identity)
                reading = replace(reading, sends_events=registered)
            pipe.tell(reading)
        pipe.tell(Done())


def main() -> None:
    pipe = _Pipe()
    requests = pipe.requests()
    if not (first := next(requests, None)):
        return
    setup = msgspec.json.decode(first, type=Setup)
    rounds = (msgspec.json.decode(request, type=SampleRequest) for request in requests)
    try:
        with session(setup.library), closing(Events(pipe.tell)) as events:
            _serve(setup, rounds, pipe, events)
    except SessionError as error:
        pipe.tell(Ended(error.state, str(error)))
