"""`gpuvigil gate`."""

import math
import signal
import sys
from typing import Any

import click

from gpuvigil.cli.options import Duration, driver_root_option, host_root_option
from gpuvigil.formats.text import printable
from gpuvigil.node.driver_probe import DriverProbe
from gpuvigil.node.gate import GateConfig, Outcome, wait_for_driver


@click.command(short_help="Wait until the driver and NVML really work here.")
@click.option("--timeout", type=Duration(), help="Stop waiting after this long.  [default: never]")
@click.option("--give-way", is_flag=True, help="Exit 0 all the same when --timeout has passed.")
@click.option(
    "--expect-gpus",
    type=click.IntRange(min=1),
    default=GateConfig.gpus,
    show_default=True,
    metavar="N",
    help="How many GPUs must answer.",
)
@click.option(
    "--deadline",
    type=Duration(),
    default="1m",
    show_default=True,
    help="A try that takes longer is a hang.",
)
@click.option(
    "--renew-after",
    type=Duration(),
    help="Exit 1, to get a new container, once NVML has failed this long with the module loaded.",
)
@click.option("--nvidia-smi", is_flag=True, help="Ask `nvidia-smi -L` in place of the library.")
@host_root_option
@driver_root_option
def gate(**options: Any) -> None:
    """Wait until the kernel module is loaded, NVML loads here and matches it, and a GPU answers.

    It trusts no ready file and never loads the module. Exits 0 once that is proven, and 1 at the
    timeout, or at once if the module is loaded but this container has no library.
    """
    if options["give_way"] and (not options["timeout"] or options["renew_after"]):
        raise click.UsageError("--give-way needs --timeout, and does not go with --renew-after")
    config = GateConfig(
        gpus=options["expect_gpus"],
        timeout=options["timeout"] or math.inf,
        deadline=options["deadline"],
        renew_after=options["renew_after"] or math.inf,
        gives_way=options["give_way"],
        library_may_come=options["driver_root"] is not None,
    )
    tries = DriverProbe(
        options["host_root"], options["driver_root"], config.gpus, options["nvidia_smi"]
    )
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcome = wait_for_driver(tries, config, lambda it: click.echo(printable(it), err=True))
    except KeyboardInterrupt:
        outcome = Outcome(False, "stopped before the driver was ready")
    click.echo(printable(outcome.reason))
    sys.exit(0 if outcome.is_open else 1)
