"""`gpuvigil audit`."""

import asyncio
from pathlib import Path

import click

from gpuvigil.app.audit import run_audit
from gpuvigil.cli.command import Command, warn
from gpuvigil.cli.options.fleet import fleet_options
from gpuvigil.cli.options.value_types import OUTPUT
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.core.monitoring.report import Verdict
from gpuvigil.report import terminal
from gpuvigil.report.summary import caveat

_EXIT_CODES = {Verdict.OK: 0, Verdict.FAILING: 1, Verdict.UNKNOWN: 3}


@click.command(
    cls=Command,
    settings=Config,
    short_help="Check once that every GPU is monitored.",
    epilog="Every option has a variable, such as GPUVIGIL_AUDIT_TIMEOUT. Secrets can also come "
    "from GPUVIGIL_AUDIT_PASSWORD and GPUVIGIL_AUDIT_BEARER_TOKEN.",
)
@click.option("--quick", is_flag=True, help="Take one sample, and do not check that values change.")
@click.option("--strict", is_flag=True, help="Exit 3 if anything is not checked.")
@click.option(
    "--fail-on",
    type=click.Choice(["failed", "degraded"]),
    help="Exit 1 if a hardware check has this severity or a worse one.",
)
@click.option(
    "--format",
    type=click.Choice(terminal.FORMATS),
    help="[default: by the ending of --output, else table]",
)
@click.option("--output", "-o", type=OUTPUT, help="Write the report to this file.")
@fleet_options
def audit(config: Config, format: str | None, output: Path | None) -> None:
    """Check that every GPU is exported, fresh and scraped, or name what is broken. It also runs the
    hardware checks that `gpuvigil checks` lists. It only reads.

    A TARGET is a URL, host[:port], a saved page, - for a page on standard input, or a list. With
    no TARGET, it checks this host's Slurm cluster, or else the cluster of your kubeconfig, or else
    this host.

    A list is @FILE, @URL of a Prometheus http_sd server, or @ansible:INVENTORY. The file has one
    target on each line, and may have a count of GPUs after it. It can also be a Prometheus file_sd
    file, or the output of `ansible-inventory --list`.

    Exits 0 for ok, 1 for failing, 2 for bad usage, 3 for unknown.
    """
    output = None if output == Path("-") else output
    terminal.check_writable(output)
    inputs = [Path(target.removeprefix("@")).absolute() for target in config.platform.targets]
    if output and output.absolute() in inputs:
        raise InputError(f"--output {output} is also an input, and would be lost")
    ending = output.suffix[1:] if output else ""

    report = asyncio.run(run_audit(config))
    terminal.publish(report, format or (ending if ending in terminal.FORMATS else "table"), output)
    if config.requirements.strict and report.verdict is Verdict.UNKNOWN and report.not_checked:
        warn(f"--strict: {caveat(report)}")
    click.get_current_context().exit(_EXIT_CODES[report.verdict])
