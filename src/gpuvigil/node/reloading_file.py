"""Reloads a value when its files change, as for a rotated certificate."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from gpuvigil.core.errors import InputError

log = logging.getLogger(__name__)

Value = TypeVar("Value")


class ReloadingFile(Generic[Value]):
    """`load` returns the value and its files, or raises InputError.

    Only a failure of the first load is raised. After a later one the last good value stays, because
    a certificate and its key are not replaced at the same instant.
    """

    def __init__(self, load: Callable[[], tuple[Value, Sequence[Path]]]) -> None:
        self._load = load
        self._value, self._files = load()
        self._stamps = self._stamps_now()

    def __call__(self) -> Value:
        if (stamps := self._stamps_now()) != self._stamps:
            self._stamps = stamps
            try:
                self._value, self._files = self._load()
            except InputError as error:
                log.warning("the changed file is not used: %s", error)
        return self._value

    def _stamps_now(self) -> list[tuple[int, ...]]:
        return [*map(_stamp, self._files)]


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size
