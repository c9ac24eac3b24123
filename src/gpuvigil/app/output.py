"""Keeps a process from blocking when nobody reads its standard output or error."""

import atexit
import io
import logging
import os
import select
import sys
import threading
from collections import deque
from typing import Any

log = logging.getLogger(__name__)

_MOST_BYTES = 4 << 20
_LAST_WAIT = 1.0


class _Outlet(io.RawIOBase):
    """A stream whose writes never block.

    A thread writes the data. If its buffer is full, data is dropped.
    """

    def __init__(self, file: int, title: str) -> None:
        self.dropped = 0
        self._file, self.name = file, title
        self._waiting: deque[bytes] = deque()
        self._size = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._pass_on, daemon=True).start()
        atexit.register(self._drain)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self._changed:
            if self._size + len(data) > _MOST_BYTES:
                self.dropped += 1
            else:
                self._waiting.append(bytes(data))
                self._size += len(data)
                self._changed.notify_all()
        return len(data)

    def _pass_on(self) -> None:
        told = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            data = self._waiting.popleft()
            is_written = self._write_all(data)
            with self._changed:
                self._size -= len(data)
                self.dropped += not is_written
                self._changed.notify_all()
            if is_written and not self._waiting and self.dropped > told:
                lost, told = self.dropped - told, self.dropped
                log.warning("%d lines were dropped, since nobody read %s", lost, self.name)

    def _write_all(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._file, data) :]
            except BlockingIOError:
                select.select([], [self._file], [])
            except OSError:
                return False
        return True

    def _drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._size, _LAST_WAIT)


_outlets: list[_Outlet] = []


def never_wait_for_readers() -> None:
    """Replace stdout and stderr for the rest of the process. Call it before logging is set up."""
    for name, title in (("stdout", "standard output"), ("stderr", "standard error")):
        if stream := getattr(sys, name):
            _outlets.append(outlet := _Outlet(stream.fileno(), title))
            text = io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", write_through=True)
            setattr(sys, name, text)


def dropped_lines() -> int:
    return sum(outlet.dropped for outlet in _outlets)
