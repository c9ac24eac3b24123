"""Reads a kernel log for `gpuvigil xid`, and notes what could not be read."""

import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

import click

from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import counted
from gpuvigil.formats.logs.kernel_log import LogReader
from gpuvigil.formats.logs.unread_log import UnreadLog
from gpuvigil.formats.text import utf8_chunks
from gpuvigil.node.kmsg import read_records

_NO_BREAK = "\xa0".encode()


class SavedLog:
    def __init__(self) -> None:
        self.warning: str | None = None
        """Why the log may have failures that are not among its records."""
        self._unread = UnreadLog()

    def records(self, stream: BinaryIO) -> Iterator[Record]:
        reader, unknown = LogReader(pasted=True), 0
        for record in self._read(stream, reader):
            unknown += record.topic is Topic.UNKNOWN
            yield record
        if reader.quoted:
            lines = counted(reader.quoted, "line")
            click.echo(f"Skipped {lines} with an XID that the kernel did not write.", err=True)
        if unknown:
            self.warning = (
                f"Skipped {counted(unknown, 'line')} about a GPU failure: it is cut off, or it is "
                "not clear that the kernel wrote it. Give the output of `sudo dmesg` or `sudo "
                "journalctl -k` instead."
            )
        else:
            self.warning = self._unread.reason

    def _read(self, stream: BinaryIO, reader: LogReader) -> Iterator[Record]:
        for chunk in _chunks(stream):
            self._unread.feed(chunk)
            # Text that is copied from a web page or a chat has no-break spaces.
            has_any = _NO_BREAK[1:] in chunk
            yield from reader.feed(chunk.replace(_NO_BREAK, b" ") if has_any else chunk)
        yield from reader.finish()


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    """Read the input in chunks. /dev/kmsg has no end, so read only what it has now."""
    if stream.isatty() or not stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):
        yield from utf8_chunks(stream)
        return
    os.set_blocking(stream.fileno(), False)
    is_drained = False
    while not is_drained:
        records, is_drained = read_records(stream.fileno())
        yield records
