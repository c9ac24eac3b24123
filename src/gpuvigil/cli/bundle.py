"""`gpuvigil bundle`."""

import asyncio
from pathlib import Path

import click

from gpuvigil.app.bundle import make_bundle
from gpuvigil.cli.command import Command, say, warn
from gpuvigil.cli.options.fleet import ledger_options, scrape_options, targets_argument
from gpuvigil.cli.options.value_types import OUTPUT, Duration
from gpuvigil.config.fleet import Config
from gpuvigil.report.terminal import check_writable


@click.command(
    cls=Command, settings=Config, short_help="Collect the evidence for a vendor's ticket."
)
@click.argument("name", metavar="NODE")
@targets_argument
@click.option("--output", "-o", type=OUTPUT, required=True, help="The .tar.gz file to write.")
@click.option("--since", type=Duration(), default="90d", help="How much history to include.")
@ledger_options
@scrape_options
def bundle(config: Config, name: str, output: Path, since: float) -> None:
    """Write one archive with what is known about NODE. It changes nothing.

    It has a summary, serial numbers and versions, the history, the agent's report, the metrics
    page, kernel lines and logs. Credentials are removed. For a plain host, also give the TARGET
    that its watch has.
    """
    check_writable(output)
    made = asyncio.run(make_bundle(config, name, since, output))
    for part, why in made.missing.items():
        warn(f"Not collected: {part}: {why}")
    say(f"Wrote {output}. Read its SUMMARY.txt before you send it.")
