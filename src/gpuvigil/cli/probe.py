"""`gpuvigil probe`."""

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from gpuvigil.cli.access import access_from, access_options
from gpuvigil.cli.options import Address, Duration, Options, driver_root_option, host_root_option
from gpuvigil.core.text import span
from gpuvigil.formats.address import exporter_url
from gpuvigil.formats.text import printable
from gpuvigil.node.driver_probe import LONGEST_DEADLINE, DriverProbe
from gpuvigil.node.probe import probe_exporter, probe_hostengine


@click.command(short_help="Check NVML, a hostengine or an exporter once.")
@click.option("--hostengine", type=Address(), help="Ask this DCGM hostengine for its GPUs.")
@click.option("--exporter", metavar="URL", help="Read this exporter's page.")
@click.option("--timeout", type=Duration(), default="10s", show_default=True, help="The deadline.")
@host_root_option
@driver_root_option
@access_options("the exporter")
def probe(**options: Any) -> None:
    """Exit 0 if at least one GPU is seen within the deadline, else 1. By default it asks NVML."""
    gpus, reason = _look(options)
    click.echo(printable(reason))
    sys.exit(0 if gpus else 1)


def _look(options: Options) -> tuple[int, str]:
    engine, exporter = options["hostengine"], options["exporter"]
    timeout = min(options["timeout"], LONGEST_DEADLINE)
    if engine and exporter is not None:
        raise click.UsageError("give --hostengine or --exporter, not both")
    if engine:
        return _within(timeout, partial(probe_hostengine, engine[0] or "127.0.0.1", engine[1]))
    if exporter is not None:
        access = access_from({**options, "use_proxy": False})
        url = exporter_url(exporter, "http", 9400)
        return _within(timeout, partial(probe_exporter, url, access))
    tally = DriverProbe(options["host_root"], options["driver_root"])(timeout)
    return tally.gpus, tally.detail


def _within(timeout: float, look: Callable[[float], tuple[int, str]]) -> tuple[int, str]:
    """Ends the process at the deadline, since nothing gentler stops a name lookup."""

    def give_up() -> None:
        click.echo(f"no whole answer within {span(timeout)}")
        os._exit(1)

    timer = threading.Timer(timeout, give_up)
    timer.start()
    try:
        # The look's own limit comes later, so that the two never speak at once.
        return look(2 * timeout)
    finally:
        timer.cancel()
