"""`gpuvigil policy`."""

import json
from pathlib import Path

import click
import msgspec
import yaml
from msgspec.structs import asdict

from gpuvigil.cli.command import Command
from gpuvigil.cli.options.shared import quarantine_percent_option, xid_options
from gpuvigil.cli.options.value_types import FILE
from gpuvigil.config.policy import PolicyConfig, policy_of, read_policy_file
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.model.policy import Limit
from gpuvigil.formats.policy_file import VERSION, RemediationEntry, policy_schema


@click.command(cls=Command, settings=PolicyConfig, short_help="Check a policy file, and print it.")
@click.argument("path", metavar="[FILE]", type=FILE, required=False)
@click.option("--format", type=click.Choice(["yaml", "json"]), default="yaml")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of a policy file instead.")
@xid_options
@quarantine_percent_option
def policy(config: PolicyConfig, path: Path | None, format: str, schema: bool) -> None:
    """Check a policy file, and print the policy in force, with the defaults and these options.

    With no FILE, print the default policy. Exits 2 if the file is not valid.
    """
    if schema:
        click.echo(json.dumps(policy_schema(), indent=2))
        return
    path = path or config.file
    file = read_policy_file(path) if path else None
    active = policy_of(config, file)
    # With pools, the default is one node for each pool, which is no budget of the fleet.
    remediate = active.remediation.at_a_time or (None if active.pools else Limit(1, False))
    limits = {"quarantine": active.quarantine, "remediate": remediate}
    remediation = file.remediation if file else RemediationEntry()
    document = {
        "version": VERSION,
        "xids": {"harmless": sorted(active.xids.harmless), "fatal": sorted(active.xids.fatal)},
        "checks": {
            name: {"severity": active.checks.get(name, check.severity).value}
            for name, check in CHECKS.items()
        },
        "budgets": {
            key: str(it) if it.is_percent else int(it.amount) for key, it in limits.items() if it
        },
        "remediation": asdict(remediation) | {"windows": [*remediation.windows]},
        "pools": msgspec.to_builtins(list(file.pools)) if file else [],
    }
    if format == "json":
        click.echo(json.dumps(document, indent=2))
    else:
        click.echo(yaml.safe_dump(document, sort_keys=False, default_flow_style=None), nl=False)
