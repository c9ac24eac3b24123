"""Prints an audit's progress and its report, or writes the report to a file."""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path

import click

from gpuvigil.core.errors import InputError
from gpuvigil.core.monitoring.report import Report

FORMATS = ("table", "json", "html")


async def with_progress(
    work: Coroutine[None, None, None], decided_of: Callable[[], tuple[int, int]]
) -> None:
    """Show how many nodes are decided, if standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        return await work
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    async def refresh() -> None:
        while True:
            decided, total = decided_of()
            progress.update(bar, completed=decided, total=total or None, refresh=True)
            await asyncio.sleep(0.2)

    progress = Progress(
        BarColumn(20),
        MofNCompleteColumn(),
        "nodes decided",
        TimeElapsedColumn(),
        "Ctrl-C reports now",
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
    )
    bar = progress.add_task("", total=None)
    with progress:
        refresher = asyncio.create_task(refresh())
        try:
            await work
        finally:
            refresher.cancel()


def check_writable(path: Path | None) -> None:
    """Fail before the audit starts if its report cannot be written. No file is changed."""
    if path and not path.exists() and not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only")


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def publish(report: Report, form: str, path: Path | None = None) -> None:
    on_terminal = path is None and bool(sys.stdout) and sys.stdout.isatty()
    write_text(_render(report, form, on_terminal), form, path)


def write_text(text: str, form: str, path: Path | None) -> None:
    """Write to the file, or else to standard output. Raises InputError."""
    if not path and not sys.stdout:
        raise InputError("cannot write the report: standard output is closed")
    if path:
        write_file(path, text)
        return
    encoding = sys.stdout.encoding if form == "table" else "utf-8"
    try:
        click.echo(text.encode(encoding, "backslashreplace"), nl=False)
    except OSError as error:
        # Python would try the write again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A reader that closes the pipe early, such as `head`, must not change the exit code.
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot write the report: {error.strerror}") from None


def _render(report: Report, form: str, on_terminal: bool) -> str:
    if form == "json":
        from gpuvigil.report.json import render_json

        return render_json(report)
    if form == "html":
        from gpuvigil.report.html import render_html

        return render_html(report)
    from gpuvigil.report.table import render_table

    colour = on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(shutil.get_terminal_size().columns, 120) if on_terminal else 100
    return render_table(report, width, colour)
