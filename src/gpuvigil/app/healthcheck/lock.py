"""Lets one health check run at a time. Checks that overlap with it wait and share its result."""

import fcntl
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from gpuvigil.node.state import StateFolder

_POLL = 0.05


class Result(Struct, frozen=True):
    lines: tuple[tuple[int, str], ...]
    """The lines to log, each with its level."""
    has_fault: bool = False
    is_recovered: bool = False
    """Every GPU has recovered, and only the hold time remains."""
    is_drained: bool = False
    gpus_answer: bool = False


class _Shared(Struct, frozen=True):
    ended: int
    """Identifies the run."""
    result: Result


def run_once(state: StateFolder, patience: float, check: Callable[[], Result]) -> Result | None:
    """Return None if another check runs for longer than `patience`. Raises PlatformError."""
    with state.open_lock("healthcheck.lock") as lock:
        before = _shared(lock)
        if not _acquire(lock, patience):
            return None
        if (shared := _shared(lock)) and shared != before:
            return shared.result
        result = check()
        # If this fails, the waiting checks only run their own check.
        with suppress(OSError), Path(lock.name).open("r+b") as file:
            file.truncate(file.write(msgspec.json.encode(_Shared(time.monotonic_ns(), result))))
        return result


def _acquire(lock: IO[str], patience: float) -> bool:
    give_up = time.monotonic() + patience
    while time.monotonic() < give_up:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_POLL)
    return False


def _shared(lock: IO[str]) -> _Shared | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(Path(lock.name).read_bytes(), type=_Shared)
    return None
