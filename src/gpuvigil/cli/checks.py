"""`gpuvigil checks`."""

import re
import shutil

import click

from gpuvigil.cli.command import Command
from gpuvigil.cli.options.shared import policy_option
from gpuvigil.config.policy import PolicyConfig, load_policy
from gpuvigil.core.checks.registry import CHECKS, unknown_check
from gpuvigil.core.errors import InputError
from gpuvigil.formats.metrics.counters import counters_for_checks
from gpuvigil.report.checks import checks_json, checks_table, one_check


@click.command(
    cls=Command, settings=PolicyConfig, short_help="List the hardware checks, or explain one."
)
@click.argument("name", metavar="[CHECK]", required=False)
@click.option("--format", type=click.Choice(["table", "json"]), default="table")
@click.option(
    "--counters",
    metavar="VERSION",
    help="Print a counters file for dcgm-exporter with the checks' fields, for this version of "
    "DCGM. It is the first number in the image's tag, such as 4.4.2.",
)
@policy_option
def checks(config: PolicyConfig, name: str | None, format: str, counters: str | None) -> None:
    """List the hardware checks and their severities. With a CHECK, show its signals and its fix.

    A failed check is a GPU fault, which --quarantine acts on. A degraded check is reported, and
    changes no exit code unless `gpuvigil audit` gets --fail-on degraded.
    """
    if name is not None and name not in CHECKS:
        raise InputError(unknown_check(name))
    if counters is not None:
        if not (version := re.match(r"v?([0-9]{1,3})(?:\.([0-9]{1,3}))?(?:$|[.-])", counters)):
            raise InputError(f"--counters: {counters!r} is not a version of DCGM, such as 4.4.2")
        click.echo(counters_for_checks(tuple(map(int, version.groups("0")))), nl=False)
        return
    severities = load_policy(config).checks
    if format == "json":
        click.echo(checks_json([name] if name else CHECKS, severities))
    elif name:
        click.echo(one_check(CHECKS[name], severities))
    else:
        click.echo(checks_table(severities, shutil.get_terminal_size((100, 24)).columns))
