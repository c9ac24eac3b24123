"""`gpuvigil probe`."""

import sys

import click

from gpuvigil.app.probe import run_probe
from gpuvigil.cli.command import Command, say
from gpuvigil.cli.options.shared import access_options, driver_root_option, host_root_option
from gpuvigil.cli.options.value_types import Address, Duration
from gpuvigil.config.probe import ProbeConfig


@click.command(
    cls=Command, settings=ProbeConfig, short_help="Check NVML, a hostengine or an exporter once."
)
@click.option("--hostengine", type=Address(), help="Ask this DCGM hostengine for its GPUs.")
@click.option("--exporter", metavar="URL", help="Read this exporter's page.")
@click.option("--timeout", type=Duration(), help="The time limit.")
@host_root_option
@driver_root_option
@access_options("the exporter")
def probe(config: ProbeConfig) -> None:
    """Exit 0 if at least one GPU is seen within the time limit, else 1. By default, ask NVML."""
    if config.hostengine and config.exporter is not None:
        raise click.UsageError("give --hostengine or --exporter, not both")
    gpus, reason = run_probe(config)
    say(reason)
    sys.exit(0 if gpus else 1)
