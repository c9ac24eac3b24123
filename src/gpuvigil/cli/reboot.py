"""`gpuvigil reboot`."""

import click

from gpuvigil.cli.command import Command, say
from gpuvigil.cli.options.shared import host_root_option
from gpuvigil.config.host import HostConfig
from gpuvigil.node.reboot import reboot_once


@click.command(cls=Command, settings=HostConfig, short_help="Reboot this host. The chart runs it.")
@click.option("--if-boot", metavar="ID", required=True, help="Only if this is still the boot ID.")
@host_root_option
def reboot(config: HostConfig, if_boot: str) -> None:
    """Ask systemd to reboot this host, unless its boot ID has already changed.

    It drains nothing. In a container, it needs the host's PID namespace.
    """
    say(reboot_once(config.host_root, if_boot))
