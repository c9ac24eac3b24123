"""`gpuvigil status`."""

import asyncio
import time
from typing import Any

import click

from gpuvigil.cli.fleet import is_slurm
from gpuvigil.cli.fleet_options import cluster_options, platform_option
from gpuvigil.cli.options import Options
from gpuvigil.cli.site import existing_site
from gpuvigil.cli.state import ledger_options
from gpuvigil.core.errors import PlatformError
from gpuvigil.formats.text import printable
from gpuvigil.report.status import Marks, shifted, status_json, status_table
from gpuvigil.storage.ledger_client import LedgerClient


@click.command(short_help="Show our marks, repair attempts and saved evidence.")
@click.argument("node", required=False)
@click.option("--full", is_flag=True, help="The whole evidence, not just its last lines.")
@click.option("--format", type=click.Choice(["table", "json"]), default="table", show_default=True)
@platform_option
@cluster_options
@ledger_options
def status(node: str | None, **options: Any) -> None:
    """Show our marks and the last week's repair attempts. With a NODE, also the saved evidence."""
    click.echo(asyncio.run(_status(node, options)), nl=False)


async def _status(node: str | None, options: Options) -> str:
    marks = Marks()
    async with existing_site(options) as site:
        ledger_client = LedgerClient(site.store)
        ledger = shifted(await ledger_client.read(), time.time() - ledger_client.clock())
        try:
            if site.isolator:
                blockers = (await site.isolator.isolation_state()).blockers
                known = {node, *ledger.counts, *ledger.quarantines, *site.isolator.marks()}
                left_alone = {name: it.detail for name, it in blockers.items() if name in known}
                marks = Marks(site.isolator.marks(), left_alone)
        except PlatformError as error:
            if ledger.quarantines or is_slurm(options):
                click.echo(printable(f"The marks themselves cannot be seen: {error}"), err=True)
    if options["format"] == "json":
        return status_json(ledger, marks, ledger_client.switched_off, node)
    return status_table(ledger, marks, ledger_client.switched_off, node, options["full"])
