"""Reads a text log from a saved position, also after the log was rotated."""

import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

_CHUNK = 1 << 16
_CHECKED = 1024
_LONGEST_PAST = 512 << 20
_COMPRESSORS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2"}
_ROTATED = re.compile(r"(?:\.(\d{1,4})|[._-]\d[\d_-]++)(\.[a-z]\w++)?")


class Cursor(Struct, frozen=True, omit_defaults=True):
    """How far the kernel log has been read. It is part of a stored format."""

    boot: str
    file: int = 0
    """The inode of a text log. 0 for /dev/kmsg."""
    position: int = -1
    """A text log's offset, or the sequence number of a record."""
    checksum: int | None = None
    """The CRC of the bytes before the offset.

    It identifies the file after a copy or compression.
    """
    modified: int | None = None
    """The file's modification time, in nanoseconds."""
    is_exact: bool = False
    """The position is the last record of any kind, so a jump in sequence numbers is a loss."""


class TextLog:
    """Without a cursor, it starts with the oldest file that was written in this boot."""

    def __init__(self, path: Path, boot: str, cursor: Cursor | None) -> None:
        self.cursor = cursor
        self._path = path
        self._boot = boot
        self._file: BinaryIO | None = None
        """The cursor's file. It stays open, because a writer goes on using it after a rename."""
        self._seen: tuple[int, int, int] | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def read(self) -> Iterator[bytes | None]:
        """Yield new whole lines, and None where lines were lost. Raises OSError."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            if not self._file:
                raise
            status = None
            if not os.fstat(self._file.fileno()).st_nlink:
                yield from self._lines(self._file, self.cursor.position if self.cursor else 0)
                raise
        is_read = False
        is_renamed = self.cursor and (not status or status.st_ino != self.cursor.file)
        can_tell = self.cursor and (self.cursor.position or is_renamed)
        if self._file and self.cursor and can_tell and self._holds(self._file):
            yield from self._lines(self._file, self.cursor.position)
            is_read = True
            if not status or not status.st_size or status.st_ino == self.cursor.file:
                return
        if status and (seen := (status.st_ino, status.st_size, status.st_mtime_ns)) != self._seen:
            yield from self._catch_up(status, is_read)
            self._seen = seen

    def _catch_up(self, status: os.stat_result, is_read: bool) -> Iterator[bytes | None]:
        """Read the files after a rotation. `is_read` means that the cursor's file is fully read."""
        cursor = self.cursor
        if cursor is None:
            booted = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
            start = max(0, status.st_size - _LONGEST_PAST)
            earlier = [] if start else [path for path, _ in self._rotated(booted)]
            files, is_found = [*earlier, self._path], not start
        else:
            files, is_found = self._unread_files(cursor, status)
            start = cursor.position if is_found else 0
        if not (is_found or is_read):
            yield None
        for path in files:
            if path == self._path and not status.st_size and is_found and len(files) > 1:
                return  # The writer may not have moved to the new file yet.
            self.close()
            try:
                self._file = _opened(path)
                yield from self._lines(self._file, start)
            # Each compressor has errors of its own.
            except Exception:
                if path == self._path:
                    raise
                yield None
            if path.suffix in _COMPRESSORS:
                self.close()
            start = 0

    def _unread_files(self, cursor: Cursor, status: os.stat_result) -> tuple[list[Path], bool]:
        """Return the unread files, oldest first, and whether the first is the cursor's file."""
        is_same = status.st_ino == cursor.file
        if is_same and cursor.position and self._path_holds(self._path):
            return [self._path], True
        rotated = self._rotated(cursor.modified or 0)
        newer = [path for path, it in rotated if it.st_mtime_ns > (cursor.modified or 2**63)]
        if not cursor.position:
            renamed = [path for path, it in rotated if it.st_ino == cursor.file]
            files = [path for path, _ in rotated if path in renamed or path in newer]
            was_cut = not status.st_size and status.st_mtime_ns > (cursor.modified or 2**63)
            return [*files, self._path], (is_same and not was_cut) or bool(files)
        files = [*(path for path, _ in rotated), self._path]
        own = next((at for at, path in enumerate(files) if self._path_holds(path)), None)
        return ([*newer, self._path], False) if own is None else (files[own:], True)

    def _rotated(self, since: int) -> list[tuple[Path, os.stat_result]]:
        """Return the rotated files that were modified since that time, oldest first."""
        name, found = self._path.name, []
        with suppress(OSError):
            for path in self._path.parent.iterdir():
                ending = _ROTATED.fullmatch(path.name, len(name))
                # A file exists twice while it is being compressed.
                if ending and path.name.startswith(name) and not _has_original(path, ending[2]):
                    status = path.stat()
                    found.append((status.st_mtime_ns, -int(ending[1] or 0), path, status))
        return [(path, it) for modified, _, path, it in sorted(found) if modified >= since]

    def _path_holds(self, path: Path) -> bool:
        with suppress(Exception), _opened(path) as file:
            return self._holds(file)
        return False

    def _holds(self, file: BinaryIO) -> bool:
        """Return whether this is the cursor's file, judged by its content."""
        assert self.cursor
        if self.cursor.checksum is None:
            status = os.fstat(file.fileno())
            return status.st_ino == self.cursor.file and status.st_size >= self.cursor.position
        return zlib.crc32(_before(file, self.cursor.position)) == self.cursor.checksum

    def _lines(self, file: BinaryIO, position: int) -> Iterator[bytes]:
        tail, rest = _before(file, position), b""
        while True:
            status = os.fstat(file.fileno())
            data = rest + (chunk := file.read(_CHUNK))
            whole = data.rfind(b"\n") + 1 or (len(data) if len(data) > _CHUNK else 0)
            lines, rest = data[:whole], data[whole:]
            if lines:
                yield lines
            position, tail = position + whole, (tail + lines)[-_CHECKED:]
            self.cursor = Cursor(
                self._boot, status.st_ino, position, zlib.crc32(tail), status.st_mtime_ns
            )
            if not chunk:
                return


def _opened(path: Path) -> BinaryIO:
    if path.suffix in _COMPRESSORS:
        file: BinaryIO = import_module(_COMPRESSORS[path.suffix]).open(path)
        return file
    if path.suffix in (".zst", ".lz4"):
        raise OSError(f"{path} cannot be unpacked")
    return path.open("rb", buffering=0)


def _has_original(path: Path, suffix: str | None) -> bool:
    return bool(suffix) and path.with_suffix("").exists()


def _before(file: BinaryIO, position: int) -> bytes:
    start = file.seek(max(0, position - _CHECKED))
    return file.read(position - start)
