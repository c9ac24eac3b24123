"""`gpuvigil status`."""

import asyncio

import click

from gpuvigil.app.status import read_status
from gpuvigil.cli.command import Command, warn
from gpuvigil.cli.options.fleet import ledger_options, platform_options
from gpuvigil.config.fleet import Config
from gpuvigil.report.status import status_json, status_table


@click.command(cls=Command, settings=Config, short_help="Show quarantines and recent repairs.")
@click.argument("name", metavar="[NODE]", required=False)
@click.option("--full", is_flag=True, help="Show all of the evidence, and not only its last lines.")
@click.option("--format", type=click.Choice(["table", "json"]), default="table")
@platform_options
@ledger_options
def status(config: Config, name: str | None, full: bool, format: str) -> None:
    """Show what is in quarantine, and the repairs of the last week.

    With a NODE, also show the evidence that was saved before each repair.
    """
    found = asyncio.run(read_status(config, name, warn))
    text = status_json(*found, name) if format == "json" else status_table(*found, name, full)
    click.echo(text, nl=False)
