"""The options that say where the ledger is and how to restart."""

import click

from gpuvigil.cli.options import Duration, Options, several, state_dir_option
from gpuvigil.clients.hostengine import DEFAULT_PORT
from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.platforms.local.platform import Services


def checked_namespace(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    if name and not (name.isascii() and name.replace("-", "").isalnum()):
        raise click.BadParameter(f"{name!r} is no namespace")
    return name


ledger_options = several(
    click.option(
        "--namespace", "-n", callback=checked_namespace, help="Where the ledger is, in Kubernetes."
    ),
    state_dir_option,
)
restart_options = several(
    click.option(
        "--step-timeout",
        type=Duration(),
        default="5m",
        show_default=True,
        help="For each step of a repair.",
    ),
    click.option(
        "--restart-command",
        metavar="COMMAND",
        help="Restarts a target, with no shell. {node}, {host} and {component} are filled in.",
    ),
    click.option("--exporter-unit", default=Services.exporter, show_default=True, metavar="UNIT"),
    click.option(
        "--hostengine-unit", default=Services.hostengine, show_default=True, metavar="UNIT"
    ),
    click.option(
        "--hostengine-port",
        type=click.IntRange(1, 65535),
        default=DEFAULT_PORT,
        show_default=True,
        help="Of this host's hostengine.",
    ),
)


def services_from(options: Options) -> Services:
    text, timeout = options["restart_command"], options["step_timeout"]
    return Services(
        options["exporter_unit"],
        options["hostengine_unit"],
        options["hostengine_port"],
        options["grace"],
        timeout,
        RestartCommand.parse(text, timeout) if text else None,
    )
