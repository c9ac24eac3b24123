"""`gpuvigil resume`."""

import click

from gpuvigil.cli.command import Command
from gpuvigil.cli.options.shared import state_dir_option
from gpuvigil.config.host import HostConfig
from gpuvigil.node.state import StateFolder


@click.command(cls=Command, settings=HostConfig, short_help="End a pause.")
@state_dir_option
def resume(config: HostConfig) -> None:
    """End a pause, so that this host's agent reads the GPUs again and its watch may act."""
    was_paused = StateFolder(config.state_folder).resume()
    click.echo("The pause has ended." if was_paused else "There was no pause.")
