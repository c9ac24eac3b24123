"""`gpuvigil audit`."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from gpuvigil.cli import terminal
from gpuvigil.cli.fleet import open_fleet
from gpuvigil.cli.fleet_options import fleet_options
from gpuvigil.cli.options import OUTPUT, Options
from gpuvigil.core.errors import InputError
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import AuditRequirements, Report, Verdict
from gpuvigil.fleet.audit import Audit


@click.command(
    short_help="Prove that every GPU is exported, fresh and scraped.",
    epilog="Every option has a variable, such as GPUVIGIL_AUDIT_TIMEOUT. Secrets can also come "
    "from GPUVIGIL_AUDIT_PASSWORD and GPUVIGIL_AUDIT_BEARER_TOKEN.",
)
@click.option("--quick", is_flag=True, help="One sample: freshness is not checked.")
@click.option("--strict", is_flag=True, help="Exit 3 if anything is not checked.")
@click.option(
    "--format",
    type=click.Choice(terminal.FORMATS),
    help="[default: by the ending of --output, else table]",
)
@click.option("--output", "-o", type=OUTPUT, help="Write the report to this file.")
@fleet_options
def audit(**options: Any) -> None:
    """Prove that every GPU is exported, fresh and scraped, or name what is broken. It only reads.

    A TARGET is a URL, host[:port], a saved page, - for a page on standard input, or @FILE with one
    target a line and an optional count of GPUs after it. With none, this host's Slurm cluster is
    audited, or else the cluster of your kubeconfig, or else this host.

    Exits 0 for ok, 1 for failing, 2 for bad usage, 3 for unknown.
    """
    output = None if options["output"] == Path("-") else options["output"]
    terminal.check_writable(output)
    inputs = [Path(target.removeprefix("@")).absolute() for target in options["targets"]]
    if output and output.absolute() in inputs:
        raise InputError(f"--output {output} is also an input, and would be lost")
    ending = output.suffix[1:] if output else ""
    form = options["format"] or (ending if ending in terminal.FORMATS else "table")

    report = asyncio.run(_audit(options))
    terminal.publish(report, form, output)
    if options["strict"] and report.verdict is Verdict.UNKNOWN and report.not_checked:
        click.echo(f"--strict: not checked: {', '.join(report.not_checked)}", err=True)
    click.get_current_context().exit(terminal.EXIT_CODES[report.verdict])


async def _audit(options: Options) -> Report:
    detection = DetectionConfig(options["collect_interval"], options["timeout"], options["quick"])
    async with open_fleet(options, detection) as (platform, query_coverage):
        run = Audit(platform, detection, query_coverage, options["node"], options["concurrency"])
        return await attend(run, AuditRequirements(options["expect_total"], options["strict"]))


async def attend(run: Audit, requirements: AuditRequirements) -> Report:
    """Run an audit for a person: with progress, and with an answer to Ctrl-C."""
    if not await terminal.until_interrupted(terminal.with_progress(run.run(), run.progress)):
        click.echo("Interrupted: this is what is known so far.", err=True)
    return run.report(requirements, datetime.now(UTC))
