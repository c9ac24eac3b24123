"""Follows /dev/kmsg or a text log, from where the agent last stopped."""

import asyncio
import errno
import os
import re
import stat
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from pathlib import Path

from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import counted
from gpuvigil.formats.logs.kernel_log import LogReader
from gpuvigil.node.agent.text_log import Cursor, TextLog
from gpuvigil.node.kmsg import read_records
from gpuvigil.node.sockets import ready

_POLL, _RETRY = 0.05, 1.0
_SEQUENCE = re.compile(rb"\d++,(\d{1,20}+),")
_ROTATED_AWAY = Record(Topic.GAP, text="the log was rotated or cut, and its rest cannot be found")

OnRecords = Callable[[Sequence[Record], bool], None]
"""The flag is True for old records, whose fault may already be fixed."""


class KernelLog:
    """With `lost_its_place`, the saved position is lost, so no record counts as old."""

    def __init__(
        self,
        path: Path,
        boot: str,
        cursor: Cursor | None,
        position_is_lost: bool,
        on_records: OnRecords,
        on_followed: Callable[[], None],
    ) -> None:
        self.cursor = cursor
        self.is_followed = False
        self.trouble: str | None = None
        self._path = path
        self._boot = boot
        self._position_is_lost = position_is_lost
        self._on_records = on_records
        self._on_followed = on_followed

    async def run(self) -> None:
        while True:
            try:
                is_text = stat.S_ISREG(self._path.stat().st_mode)
                await (self._follow_text() if is_text else self._follow_device())
            except OSError as error:
                self.is_followed = False
                self.trouble = f"cannot read the kernel log {self._path} ({error.strerror})"
                await asyncio.sleep(_RETRY)

    async def _follow_device(self) -> None:
        cursor = None if not self.cursor or self.cursor.file else self.cursor
        is_old = cursor is None and not self._position_is_lost
        if cursor and cursor.boot != self._boot:
            # The ring buffer is new after a boot, so all of it is later than our first start.
            cursor = Cursor(self._boot, is_exact=True)
        ring = _Ring(cursor or Cursor(self._boot, position=-1))
        with open(self._path, "rb", buffering=0, opener=_without_blocking) as file:  # noqa: ASYNC230
            while True:
                data, is_drained = read_records(file.fileno())
                if not data and os.path.samestat(os.fstat(file.fileno()), os.stat(os.devnull)):  # noqa: PTH116
                    raise OSError(errno.ENODATA, "it is the null device")
                self._on_records(ring.new_records(data), is_old)
                is_old &= not is_drained
                # Save no cursor among old records: after a restart, the rest would count as new.
                if not is_old:
                    self.cursor = Cursor(self._boot, 0, ring.seen, is_exact=ring.is_exact)
                if is_drained:
                    self._note_followed()
                # A pipe with no writer is always ready.
                await asyncio.sleep(0 if data else _POLL)
                if is_drained:
                    await ready(file.fileno())

    async def _follow_text(self) -> None:
        cursor = self.cursor if self.cursor and self.cursor.file else None
        old, reader = await self._count_old(cursor), LogReader()
        with closing(TextLog(self._path, self._boot, cursor)) as log:
            while True:
                async for records in _records(log, reader):
                    self._on_records(records[:old], True)
                    self._on_records(records[old:], False)
                    old = max(0, old - len(records))
                    if not old and log.cursor and log.cursor.boot == self._boot:
                        self.cursor = log.cursor
                self.cursor, old = log.cursor, 0
                self._note_followed()
                await asyncio.sleep(_POLL)

    async def _count_old(self, cursor: Cursor | None) -> int:
        """Return how many of the file's records are old.

        A text log has lines from earlier boots.
        """
        if cursor and cursor.boot == self._boot:
            return 0
        if not cursor and not self._position_is_lost:
            return sys.maxsize
        # We ran before this boot, so records after the driver's last load are new.
        count, old = 0, sys.maxsize if cursor else 0
        with closing(TextLog(self._path, self._boot, cursor)) as log:
            async for records in _records(log, LogReader()):
                for record in records:
                    count += 1
                    old = count if record.topic is Topic.LOADED else old
        return old

    def _note_followed(self) -> None:
        if not self.is_followed:
            self.is_followed, self.trouble = True, None
            self._on_followed()


class _Ring:
    """The records of /dev/kmsg after a cursor. A skipped sequence number is a lost record."""

    def __init__(self, cursor: Cursor) -> None:
        self.seen, self.is_exact = cursor.position, cursor.is_exact
        self._reader = LogReader()

    def new_records(self, data: bytes) -> list[Record]:
        records = []
        for line in data.splitlines(keepends=True):
            if found := _SEQUENCE.match(line):
                if (sequence := int(found[1])) <= self.seen:
                    self.is_exact |= sequence == self.seen
                    continue
                if self.is_exact and sequence > self.seen + 1:
                    records.append(_overrun(sequence - self.seen - 1))
                self.seen, self.is_exact = sequence, True
            records += self._reader.feed(line)
        return records


async def _records(log: TextLog, reader: LogReader) -> AsyncIterator[list[Record]]:
    for lines in log.read():
        yield [_ROTATED_AWAY] if lines is None else reader.feed(lines)
        await asyncio.sleep(0)


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _overrun(lost: int) -> Record:
    return Record(Topic.GAP, text=f"the kernel's ring buffer lost {counted(lost, 'record')}")
