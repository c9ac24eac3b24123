"""`gpuvigil repair`."""

import time

import click

from gpuvigil.app.repair import run_repair
from gpuvigil.cli.command import Command, say, warn
from gpuvigil.cli.options.fleet import ledger_options, restart_options, scrape_options
from gpuvigil.config.fleet import Config
from gpuvigil.core.model.ledger import Outcome


@click.command(cls=Command, settings=Config, short_help="Repair the monitoring of one node, now.")
@click.argument("name", metavar="NODE")
@click.option("--force", is_flag=True, help="Restart even if only some GPUs have no metrics.")
@restart_options
@ledger_options
@scrape_options
def repair(config: Config, name: str) -> None:
    """Check NODE, save the evidence, and restart its hostengine and exporter as needed.

    It ignores the budgets. It waits for a watch's repairs to end, and no new one starts meanwhile.
    It does not change a node that is paused, faulty or hands-off. With --restart-command and no
    cluster, NODE is a target.

    Exits 0 if the node's monitoring works afterwards, else 1.
    """
    last = ""

    def show_step(step: str) -> None:
        nonlocal last
        if step != last:
            warn(f"{time.strftime('%H:%M:%S')} {step}")
        last = step

    end = run_repair(config, name, show_step)
    say(f"{name}: {end.outcome}: {end.result}")
    click.get_current_context().exit(end.outcome is not Outcome.REPAIRED)
