"""`gpuvigil release`."""

import asyncio
import sys

import click

from gpuvigil.app.release import run_release
from gpuvigil.cli.command import Command, say
from gpuvigil.cli.options.fleet import ledger_options, platform_options
from gpuvigil.config.fleet import Config


@click.command(cls=Command, settings=Config, short_help="End the quarantine of a node or a GPU.")
@click.argument("name", metavar="[NODE]", required=False)
@click.argument("gpu", required=False)
@click.option("--all", is_flag=True, help="Release every node.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even if a GPU has not recovered.")
@platform_options
@ledger_options
def release(config: Config, name: str | None, gpu: str | None, all: bool, yes: bool) -> None:
    """Accept NODE as it is, and remove our taints, cordon or drain from it.

    gpuvigil then forgets which GPUs and fields the node had, accepts its links and ports as they
    are, and resets its repair budget. With a GPU, it releases only that GPU. Give its index, UUID,
    PCI address or DRA device.

    On a terminal, it asks first if a GPU has not recovered. Exits 1 if the node stays out of
    service.
    """
    if bool(name) == all:
        raise click.UsageError("give a NODE or --all")

    def confirm() -> bool:
        if yes or not (sys.stdin and sys.stdin.isatty()):
            return True
        return click.confirm("A broken GPU may then get work. Release anyway?", err=True)

    click.get_current_context().exit(not asyncio.run(run_release(config, name, gpu, say, confirm)))
