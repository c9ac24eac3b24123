"""`gpuvigil history`."""

import asyncio
import gc
from pathlib import Path

import click

from gpuvigil.app.history import ask, formatted
from gpuvigil.cli.command import Command, warn
from gpuvigil.cli.options.fleet import ledger_options, platform_options
from gpuvigil.cli.options.value_types import OUTPUT, Duration
from gpuvigil.config.fleet import Config
from gpuvigil.core.history.query import Question
from gpuvigil.report.history.words import completeness
from gpuvigil.report.terminal import write_text


@click.command(
    cls=Command, settings=Config, short_help="Show what broke, whom it hit, and how often."
)
@click.argument("name", metavar="[NODE]", required=False)
@click.option("--since", type=Duration(), default="7d", help="How far to look back.")
@click.option("--pool", metavar="NAME", help="Only this pool of the watch's policy.")
@click.option(
    "--workload",
    metavar="NAME",
    help="Did hardware fail under this pod or Slurm job? * matches any text.",
)
@click.option("--full", is_flag=True, help="Show all incidents, with all of their evidence.")
@click.option("--format", type=click.Choice(["table", "json", "csv", "html"]), default="table")
@click.option("--output", "-o", type=OUTPUT, help="Write to this file.")
@platform_options
@ledger_options
def history(
    config: Config,
    name: str | None,
    since: float,
    pool: str | None,
    workload: str | None,
    full: bool,
    format: str,
    output: Path | None,
) -> None:
    """Show incidents, availability, the times to detect and to return, and repeat offenders.

    It reads what a watch has stored, so no watch needs to run. Time that no watch saw is unknown.

    Exits 3 if a part of the history is lost or cannot be read.
    """

    # It does not return the answer: asyncio.run would take seconds to format it with repr().
    async def show() -> int:
        answer, stamp = await ask(config, Question(since, name, pool, workload))
        write_text(formatted(answer, stamp, format, full), format, output)
        if format == "csv":
            warn(" ".join(completeness(answer, stamp)))
        return 3 if answer.history.problems else 0

    # A history is many objects with no cycle. Collections would take a fifth of the time.
    gc.disable()
    gc.freeze()
    click.get_current_context().exit(asyncio.run(show()))
