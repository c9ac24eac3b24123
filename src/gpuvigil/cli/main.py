"""The `gpuvigil` command."""

import os
from importlib import import_module
from typing import Any

import click

from gpuvigil import __version__
from gpuvigil.core.errors import InputError, PlatformError, TemporaryError
from gpuvigil.formats.text import printable

COMMANDS = (
    "demo",
    "audit",
    "watch",
    "status",
    "history",
    "bundle",
    "test",
    "repair",
    "remediate",
    "release",
    "agent",
    "pause",
    "resume",
    "gate",
    "probe",
    "webhook",
    "certificate",
    "reboot",
    "uninstall",
    "xid",
    "checks",
    "policy",
)


class BadInput(click.ClickException):
    exit_code = 2


class TryAgain(click.ClickException):
    exit_code = os.EX_TEMPFAIL


class _LazyGroup(click.Group):
    """Imports a command's module only when that command runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"gpuvigil.cli.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, PlatformError) as error:
            # Our systemd units do not restart after exit code 2.
            may_pass = isinstance(error, TemporaryError | PlatformError)
            failure = TryAgain if may_pass and os.environ.get("GPUVIGIL_TEMPFAIL") else BadInput
            raise failure(printable(str(error))) from None
        except KeyboardInterrupt:
            # Click would exit 1, which here means that the fleet is failing.
            click.echo("Interrupted before anything was known.", err=True)
            ctx.exit(3)


@click.group(
    cls=_LazyGroup,
    context_settings={
        "auto_envvar_prefix": "GPUVIGIL",
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
    },
    epilog="""\b
Shell completion (also zsh_source and fish_source):
  eval "$(_GPUVIGIL_COMPLETE=bash_source gpuvigil)\"""",
)
@click.version_option(__version__, prog_name="gpuvigil")
def main() -> None:
    """Prove that every NVIDIA GPU is monitored, or name what is broken.

    New here? Run `gpuvigil demo`.
    """
