"""The agent's worker: the only process that loads NVML. It samples when it is told to."""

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


class _Line:
    """To the server. Orders end when it closes the pipe or dies, or at a SIGTERM."""

    def __init__(self) -> None:
        self.is_open = True
        self._orders = queue.SimpleQueue[bytes]()
        self._lock = threading.Lock()
        # The library may print, and must not do so into the pipe.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        signal.signal(signal.SIGTERM, lambda *_: self._close())
        threading.Thread(target=self._listen, daemon=True).start()

    def orders(self) -> Iterator[bytes]:
        return iter(self._orders.get, b"")

    def tell(self, message: Answer | NvmlEvent) -> None:
        with self._lock, suppress(BrokenPipeError):
            self._out.write(msgspec.json.encode(message) + b"\n")
            self._out.flush()

    def _close(self) -> None:
        self.is_open = False
        self._orders.put(b"")

    def _listen(self) -> None:
        for order in sys.stdin.buffer:
            self._orders.put(order)
        self._close()
        # With the server gone nobody would kill us, and the main thread may hang in the driver.
        time.sleep(_LAST_SECONDS)
        os._exit(1)


def _serve(setup: Setup, rounds: Iterable[SampleRequest], line: _Line, events: Events) -> None:
    readers: dict[int, GpuReader] = {}
    for order in rounds:
        count = pynvml.nvmlDeviceGetCount()
        line.tell(Counted(count, pynvml.nvmlSystemGetDriverVersion()))
        due = [it for it in range(count) if it not in order.skip and order.only in (None, it)]
        for index in due:
            if index not in readers and line.is_open:
                line.tell(GpuReadStarted(index))
                readers[index] = GpuReader(index, setup.sources, setup.shares_from)
                readers[index].prime()
        for index in due:
            if not line.is_open:
                return
            line.tell(GpuReadStarted(index))
            reader = readers[index]
            reading = reader.read()
            if setup.events and reader.identity:
                registered = events.register(reader.handle, reader.identity)
                reading = replace(reading, sends_events=registered)
            line.tell(reading)
        line.tell(Done())


def main() -> None:
    line = _Line()
    orders = line.orders()
    if not (first := next(orders, None)):
        return
    setup = msgspec.json.decode(first, type=Setup)
    rounds = (msgspec.json.decode(order, type=SampleRequest) for order in orders)
    try:
        with session(setup.library), closing(Events(line.tell)) as events:
            _serve(setup, rounds, line, events)
    except SessionError as error:
        line.tell(Ended(error.state, str(error)))


if __name__ == "__main__":
    main()
    # A normal exit would wait for the lock on stdin, which the listening thread holds.
    os._exit(0)
