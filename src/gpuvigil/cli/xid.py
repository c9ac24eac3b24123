"""`gpuvigil xid`."""

import logging
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import click

from gpuvigil.cli.options import OUTPUT
from gpuvigil.cli.xid_options import xid_options, xid_policy_from
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import counted
from gpuvigil.formats.logs.kernel_log import LogReader
from gpuvigil.formats.logs.unread_log import UnreadLog
from gpuvigil.formats.text import UnreadableError, utf8_chunks
from gpuvigil.node.kmsg import read_records
from gpuvigil.report.xids import Event, as_json, as_table, explained

_CODE = re.compile(r"(?:xid\s*)?([0-9]{1,9})", re.IGNORECASE)
_NO_BREAK = "\xa0".encode()


@click.command(short_help="Explain an XID, or list the GPU faults in a kernel log.")
@click.argument("what", metavar="CODE|FILE|-")
@click.option(
    "--format",
    type=click.Choice(["table", "json"]),
    help="[default: by the ending of --output, else table]",
)
@click.option("--output", "-o", type=OUTPUT, help="Write to this file.")
@xid_options
def xid(what: str, output: Path | None, **options: Any) -> None:
    """Explain the XID with this CODE, or the GPU failures in a FILE from dmesg, journalctl, syslog,
    /dev/kmsg or a log store. With -, read standard input. It judges as the agent does.

    Exits 1 if any is fatal, else 3 if the log is empty or a line could not be judged, else 0.
    """
    logging.basicConfig(format="%(message)s")
    policy, log, fatal = xid_policy_from(options), _Log(), False
    output = None if output == Path("-") else output
    if output and output.resolve() == Path(what).resolve():
        raise InputError(f"--output {output} is also the input, and would be lost")
    as_text = (
        as_json if (options["format"] or (output and output.suffix[1:])) == "json" else as_table
    )

    def events(records: Iterator[Record]) -> Iterator[Event]:
        nonlocal fatal
        for event in explained(records, policy):
            fatal |= event.fatal
            yield event

    try:
        with ExitStack() as files:
            if code := _CODE.fullmatch(what.strip()):
                records = iter([Record(Topic.XID, code=int(code[1]))])
            else:
                records = log.records(
                    sys.stdin.buffer if what == "-" else files.enter_context(Path(what).open("rb"))
                )
            out = files.enter_context(output.open("w")) if output else sys.stdout
            out.writelines(as_text(events(records), lambda: log.doubt))
    except BrokenPipeError:
        raise
    except UnreadableError as error:
        raise InputError(f"cannot read {what}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot use {error.filename or what}: {error.strerror}") from None
    if log.doubt and (output or as_text is as_json or not sys.stdout.isatty()):
        click.echo(log.doubt, err=True)
    click.get_current_context().exit(1 if fatal else 3 if log.doubt else 0)


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    """/dev/kmsg has no end, so it is read as far as it goes now."""
    if stream.isatty() or not stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):
        yield from utf8_chunks(stream)
        return
    os.set_blocking(stream.fileno(), False)
    is_drained = False
    while not is_drained:
        records, is_drained = read_records(stream.fileno())
        yield records


class _Log:
    def __init__(self) -> None:
        self.doubt: str | None = None
        """Why it may hold more than its records."""
        self._unread = UnreadLog()

    def records(self, stream: BinaryIO) -> Iterator[Record]:
        reader, unknown = LogReader(pasted=True), 0
        for record in self._read(stream, reader):
            unknown += record.topic is Topic.UNKNOWN
            yield record
        if reader.quoted:
            lines = counted(reader.quoted, "line")
            click.echo(f"Passed over {lines} with an XID that the kernel did not write.", err=True)
        if unknown:
            self.doubt = (
                f"Passed over {counted(unknown, 'line')} about a GPU failure: we cannot "
                "tell who wrote it, or it is cut short. Give the output of `sudo dmesg` or "
                "`sudo journalctl -k` instead."
            )
        else:
            self.doubt = self._unread.reason

    def _read(self, stream: BinaryIO, reader: LogReader) -> Iterator[Record]:
        for chunk in _chunks(stream):
            self._unread.feed(chunk)
            # A web page or a chat turns spaces into ones that do not break.
            has_any = _NO_BREAK[1:] in chunk
            yield from reader.feed(chunk.replace(_NO_BREAK, b" ") if has_any else chunk)
        yield from reader.finish()
