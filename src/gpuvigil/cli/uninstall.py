"""`gpuvigil uninstall`."""

import asyncio
from typing import Any

import click

from gpuvigil.cli.fleet import open_api
from gpuvigil.cli.fleet_options import cluster_options
from gpuvigil.cli.options import Duration, Options
from gpuvigil.cli.state import checked_namespace
from gpuvigil.clients.http import open_http
from gpuvigil.formats.text import printable
from gpuvigil.platforms.kubernetes.actions.uninstall import Uninstall

_API_TIMEOUT = 10.0


@click.command(short_help="Remove what a watch has left in a cluster.")
@click.option("--namespace", "-n", required=True, callback=checked_namespace, help="The watch's.")
@click.option("--lift-marks", is_flag=True, help="Also from GPUs that are still faulty.")
@click.option(
    "--timeout", type=Duration(), default="2m", show_default=True, help="For the watch to stop."
)
@cluster_options
def uninstall(**options: Any) -> None:
    """Remove a stopped watch's ledger, lease and node conditions. `helm uninstall` runs this.

    It names the marks on GPUs that are still faulty, which it keeps, and the pods that still have
    our gate. Exits 1 if a mark could not be lifted.
    """
    click.get_current_context().exit(not asyncio.run(_uninstall(options)))


async def _uninstall(options: Options) -> bool:
    async with open_http(_API_TIMEOUT, True) as http:
        api, _ = open_api(options, http)
        steps = Uninstall(api, options["namespace"], lambda line: click.echo(printable(line)))
        return await steps.run(options["timeout"], options["lift_marks"])
