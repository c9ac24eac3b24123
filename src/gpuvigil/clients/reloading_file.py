"""Reloads a value when its files change, as for a rotated certificate."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from gpuvigil.core.errors import InputError
from gpuvigil.formats.text import printable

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
        self.error: str | None = None
        """Why the files as they are now could not be loaded."""

    def __call__(self) -> Value:
        if self._stamps_now() != self._stamps:
            self.reload()
        return self._value

    def reload(self) -> None:
        self._stamps = self._stamps_now()
        try:
            self._value, self._files = self._load()
            self.error = None
        except InputError as error:
            self.error = str(error)
            log.warning("the changed file is not used: %s", printable(self.error))

    def _stamps_now(self) -> list[tuple[int, ...]]:
        return [*map(file_stamp, self._files)]


def file_stamp(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size
