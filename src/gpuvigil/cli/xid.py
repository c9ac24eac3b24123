"""`gpuvigil xid`."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import click

from gpuvigil.app.xid import SavedLog
from gpuvigil.cli.command import Command
from gpuvigil.cli.options.shared import xid_options
from gpuvigil.cli.options.value_types import OUTPUT
from gpuvigil.config.policy import PolicyConfig, load_policy
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.formats.text import UnreadableError
from gpuvigil.report.xids import Event, as_json, as_table, explained

_CODE = re.compile(r"(?:xid\s*)?([0-9]{1,9})", re.IGNORECASE)


@click.command(
    cls=Command,
    settings=PolicyConfig,
    short_help="Explain an XID, or list the GPU faults in a kernel log.",
)
@click.argument("what", metavar="CODE|FILE|-")
@click.option(
    "--format",
    type=click.Choice(["table", "json"]),
    help="[default: by the ending of --output, else table]",
)
@click.option("--output", "-o", type=OUTPUT, help="Write to this file.")
@xid_options
def xid(config: PolicyConfig, what: str, format: str | None, output: Path | None) -> None:
    """Explain the XID with this CODE, or the GPU failures in a FILE from dmesg, journalctl, syslog,
    /dev/kmsg or a log store. With -, read standard input. It uses the agent's rules.

    Exits 1 if any is fatal, else 3 if the log is empty or a line could not be judged, else 0.
    """
    logging.basicConfig(format="%(message)s")
    policy, log, fatal = load_policy(config).xids, SavedLog(), False
    output = None if output == Path("-") else output
    if output and output.resolve() == Path(what).resolve():
        raise InputError(f"--output {output} is also the input, and would be lost")
    as_text = as_json if (format or (output and output.suffix[1:])) == "json" else as_table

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
            out.writelines(as_text(events(records), lambda: log.warning))
    except BrokenPipeError:
        raise
    except UnreadableError as error:
        raise InputError(f"cannot read {what}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot use {error.filename or what}: {error.strerror}") from None
    if log.warning and (output or as_text is as_json or not sys.stdout.isatty()):
        click.echo(log.warning, err=True)
    click.get_current_context().exit(1 if fatal else 3 if log.warning else 0)
