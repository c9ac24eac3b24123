"""`gpuvigil gate`."""

import math
import signal
import sys

import click
from click import option

from gpuvigil.cli.command import Command, say, warn
from gpuvigil.cli.options.shared import driver_root_option, host_root_option
from gpuvigil.cli.options.value_types import Duration
from gpuvigil.config.gate import GateConfig
from gpuvigil.node.driver_probe import DriverProbe
from gpuvigil.node.gate import Outcome, wait_for_driver


@click.command(cls=Command, settings=GateConfig, short_help="Wait until the driver and NVML work.")
@option("--timeout", type=Duration(), help="Stop waiting after this time.  [default: never]")
@option("--give-way", is_flag=True, help="Exit 0 and not 1 when --timeout has passed.")
@option("--expect-gpus", type=click.IntRange(min=1), metavar="N", help="How many GPUs must answer.")
@option("--deadline", type=Duration(), help="A try that takes longer counts as a hang.")
@option(
    "--renew-after",
    type=Duration(),
    help="Exit 1, to get a new container, once NVML has failed this long with the module loaded.",
)
@option("--nvidia-smi", is_flag=True, help="Run `nvidia-smi -L` instead of loading the library.")
@host_root_option
@driver_root_option
def gate(config: GateConfig) -> None:
    """Wait until the kernel module is loaded, NVML matches it, and a GPU answers.

    It reads no ready file, and never loads the module. Exits 0 when all of that holds. Exits 1 at
    the timeout, or at once if the module is loaded but this container has no NVML library.
    """
    if config.give_way and (config.timeout == math.inf or config.renew_after != math.inf):
        raise click.UsageError("--give-way needs --timeout, and does not go with --renew-after")
    host = config.host
    probe = DriverProbe(host.host_root, host.driver_root, config.expect_gpus, config.nvidia_smi)
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcome = wait_for_driver(probe, config, warn)
    except KeyboardInterrupt:
        outcome = Outcome(False, "stopped before the driver was ready")
    say(outcome.reason)
    sys.exit(0 if outcome.is_open else 1)
