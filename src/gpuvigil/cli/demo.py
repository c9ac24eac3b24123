"""`gpuvigil demo`."""

import asyncio
import sys
from pathlib import Path

import click
from click import option

from gpuvigil.app.demo.run import run_demo
from gpuvigil.cli.options.value_types import OUTPUT, Address
from gpuvigil.report.terminal import check_writable


@click.command(short_help="Audit and repair a simulated fleet. Needs no GPU.")
@option(
    "--output",
    "-o",
    type=OUTPUT,
    default="gpuvigil-demo.html",
    show_default=True,
    help="Write the HTML report to this file.",
)
@option("--serve", is_flag=True, help="Keep the fleet running until Ctrl-C, to try commands on it.")
@option(
    "--listen",
    type=Address(),
    default="127.0.0.1:0",
    help="The address of the watch that --serve runs.  [default: a free port]",
)
def demo(output: Path, serve: bool, listen: tuple[str | None, int]) -> None:
    """Show an audit, a repair, a quarantine and the gate on a simulated fleet.

    The fleet is made of real servers on loopback. Exits 0 if the audit found exactly the simulated
    faults, and all other parts worked.
    """
    check_writable(output)
    sys.exit(0 if asyncio.run(run_demo(output, listen if serve else None)) else 1)
