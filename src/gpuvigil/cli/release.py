"""`gpuvigil release`."""

import asyncio
from typing import Any

import click

from gpuvigil.cli.fleet_options import cluster_options, platform_option
from gpuvigil.cli.options import Options
from gpuvigil.cli.site import existing_site
from gpuvigil.cli.state import ledger_options
from gpuvigil.controllers import release as releasing
from gpuvigil.formats.text import printable
from gpuvigil.storage.ledger_client import LedgerClient


@click.command(short_help="Accept a node or a GPU as it is, and lift our marks.")
@click.argument("node", required=False)
@click.argument("gpu", required=False)
@click.option("--all", is_flag=True, help="Every node.")
@platform_option
@cluster_options
@ledger_options
def release(node: str | None, gpu: str | None, **options: Any) -> None:
    """Accept NODE as it is: lift our marks, forget the GPUs and fields that it had, and give it a
    new budget. With a GPU, by UUID or PCI address, lift only the marks on that one.

    Exits 1 if a mark could not be lifted, or another has taken its place.
    """
    if bool(node) == options["all"]:
        raise click.UsageError("give a NODE or --all")
    click.get_current_context().exit(not asyncio.run(_release(node, gpu, options)))


async def _release(node: str | None, gpu: str | None, options: Options) -> bool:
    async with existing_site(options) as site:
        ledger_client = LedgerClient(site.store)
        return await releasing.release(
            ledger_client, site.isolator, node, gpu, lambda line: click.echo(printable(line))
        )
