"""`gpuvigil pause`."""

import sys

import click
from click import option

from gpuvigil.cli.command import Command, say, warn
from gpuvigil.cli.options.shared import state_dir_option
from gpuvigil.cli.options.value_types import Duration
from gpuvigil.config.host import HostConfig
from gpuvigil.core.text import span
from gpuvigil.node.state import StateFolder


@click.command(
    cls=Command, settings=HostConfig, short_help="Free this host's driver for maintenance."
)
@option("--duration", type=Duration(), default="1h", help="The pause ends after this time.")
@option("--timeout", type=Duration(), default="30s", help="How long to wait for the agent.")
@state_dir_option
def pause(config: HostConfig, duration: float, timeout: float) -> None:
    """Make this host's agent close NVML, and stop the actions of its watch.

    It returns when no process of the agent has NVML loaded. Exits 1 if one is stuck in the driver,
    and 3 if no agent or watch has used the state folder.
    """
    state = StateFolder(config.state_folder)
    state.pause(duration)
    if not state.has_had_an_agent():
        warn(
            f"No agent has used {state.folder}. If an agent runs here, it still uses the driver. "
            "Run this command as the agent's user, or give the agent's --state-dir."
        )
        if not state.has_had_a_watch():
            sys.exit(3)
    elif not state.wait_until_nvml_is_free(timeout):
        raise click.ClickException(
            f"paused, but after {span(timeout)} a worker of the agent still has NVML loaded. "
            "If it is stuck in the driver, reboot the node."
        )
    say(
        f"Paused for {span(duration)}, or until `gpuvigil resume`. No agent or watch with the "
        f"state folder {state.folder} uses the driver or changes anything."
    )
