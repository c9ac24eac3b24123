"""`gpuvigil pause`."""

import os
import time
from pathlib import Path

import click

from gpuvigil.cli.options import Duration, state_dir_option
from gpuvigil.core.text import span
from gpuvigil.node.state import StateFolder, default_state_dir


@click.command(
    short_help="Maintenance on this host: the agent lets go of the driver, repairs stop.",
    context_settings={"show_default": True},
)
@click.option("--duration", type=Duration(), default="1h", help="Until it ends by itself.")
@click.option("--timeout", type=Duration(), default="30s", help="For the agent to let go.")
@state_dir_option
def pause(duration: float, timeout: float, state_dir: Path | None) -> None:
    """Make this host's agent let go of the driver, and stop the actions of its watch.

    It returns once no process of the agent has NVML loaded. Exits 1 if one is stuck in the driver,
    and 3 if no agent or watch has used the state folder.
    """
    state = StateFolder(state_dir or default_state_dir(os.environ))
    state.pause(duration)
    give_up = time.monotonic() + timeout
    if not state.has_had_an_agent():
        click.echo(
            f"No agent has used {state.folder}. If one runs here, it still holds the driver: "
            "pause as its user, or give its --state-dir.",
            err=True,
        )
        if not state.has_had_a_watch():
            click.get_current_context().exit(3)
    while state.has_had_an_agent() and not state.nvml_is_free():
        if time.monotonic() > give_up:
            raise click.ClickException(
                f"paused, but after {span(timeout)} a worker of the agent still has NVML loaded. "
                "If it is stuck in the driver, only a reboot may free it."
            )
        time.sleep(0.05)
    click.echo(
        f"No agent or watch that uses {state.folder} holds the driver or acts, "
        f"for {span(duration)} or until `gpuvigil resume`."
    )
