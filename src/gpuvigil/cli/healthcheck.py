"""`gpuvigil-healthcheck`."""

import sys

import click

from gpuvigil import __version__
from gpuvigil.app.healthcheck.main import run_healthcheck
from gpuvigil.config.healthcheck import DEFAULT_FILE, VARIABLE


@click.command(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=f"Its settings are in {DEFAULT_FILE}, or in the file that {VARIABLE} names.",
)
@click.version_option(__version__, prog_name="gpuvigil-healthcheck")
def healthcheck() -> None:
    """Check this node's GPUs for faults, as Slurm's HealthCheckProgram, Prolog or Epilog.

    If its settings allow, it drains and undrains the node, and repairs its exporter. Exits 1 while
    a GPU has a fault, 2 if the check could not run, and else 0. As a Prolog or an Epilog it fails
    only for a fault.
    """
    sys.exit(run_healthcheck())
