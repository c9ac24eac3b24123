"""`gpuvigil status`."""

import asyncio
from functools import partial

import click

from gpuvigil.app.status import follow_status, status_text
from gpuvigil.cli.command import Command, warn
from gpuvigil.cli.options.fleet import ledger_options, platform_options
from gpuvigil.config.fleet import Config
from gpuvigil.report.status import status_table
from gpuvigil.report.status_json import status_json


@click.command(cls=Command, settings=Config, short_help="Show what is wrong, and what to do next.")
@click.argument("name", metavar="[NODE]", required=False)
@click.option("--watch", "-w", "live", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--full", is_flag=True, help="Show all nodes, and all of the evidence.")
@click.option("--format", type=click.Choice(["table", "json"]), default="table")
@platform_options
@ledger_options
def status(config: Config, name: str | None, live: bool, full: bool, format: str) -> None:
    """Show the watch's findings, our marks, the next step, and the repairs of the last week.

    With a NODE, also show all steps of each fix, and the evidence that was saved before each
    repair. It reads what the watch has stored, and says how old that is.
    """
    render = status_json if format == "json" else partial(status_table, whole=full)
    if live:
        asyncio.run(follow_status(config, name, render))
    else:
        click.echo(asyncio.run(status_text(config, name, render, warn)), nl=False)
