"""`gpuvigil audit`."""

import asyncio
import socket
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from gpuvigil.cli import terminal
from gpuvigil.cli.options import Duration, access_from, access_options
from gpuvigil.clients.access import Access
from gpuvigil.clients.exporter import scrape
from gpuvigil.clients.http import open_http
from gpuvigil.core.errors import InputError
from gpuvigil.core.inventory import Inventory
from gpuvigil.core.policy import Policy
from gpuvigil.core.report import Demands, Report, conclude
from gpuvigil.core.words import listed
from gpuvigil.fleet.audit import DEFAULT_CONCURRENCY, Audit
from gpuvigil.platforms.local import local_inventory
from gpuvigil.platforms.targets import Defaults, target_inventory


@click.command(
    short_help="Prove that every GPU is exported and fresh.",
    epilog="Every option has a variable, such as GPUVIGIL_AUDIT_TIMEOUT. Secrets can also come "
    "from GPUVIGIL_AUDIT_PASSWORD and GPUVIGIL_AUDIT_BEARER_TOKEN.",
)
@click.argument("targets", nargs=-1, type=click.Path(readable=False), metavar="[TARGET]...")
@click.option(
    "--platform",
    type=click.Choice(["auto", "local"]),
    default="auto",
    help="Where the inventory comes from.",
)
@click.option("--node", multiple=True, metavar="NAME", help="Audit only this node. Repeatable.")
@click.option("--expect-gpus", type=click.IntRange(1, 1024), help="GPUs on each target.")
@click.option("--expect-total", type=click.IntRange(1), help="GPUs in the whole fleet.")
@click.option(
    "--collect-interval",
    type=Duration(),
    help="How often the exporters collect. Frozen means still for three of these.  [default: 30s]",
)
@click.option(
    "--timeout", type=Duration(), default="10s", show_default=True, help="For one whole request."
)
@click.option("--quick", is_flag=True, help="One sample: freshness is not checked.")
@click.option("--strict", is_flag=True, help="Exit 3 if anything is unchecked or a node is down.")
@click.option("--format", type=click.Choice(terminal.FORMATS), default="table", show_default=True)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
    help="Write the report to this file.",
)
@click.option(
    "--exporter-port",
    type=click.IntRange(1, 65535),
    default=9400,
    show_default=True,
    help="For hosts without a port.",
)
@click.option(
    "--host-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    help="Where this host's proc and sys are.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    default=DEFAULT_CONCURRENCY,
    show_default=True,
    help="Scrapes at a time.",
)
@click.option("--use-proxy", is_flag=True, help="Honour http_proxy, https_proxy and no_proxy.")
@access_options("the exporters")
@click.pass_context
def audit(context: click.Context, /, **options: Any) -> None:
    """Prove that every GPU is exported and fresh, or name what is broken. It only reads.

    A TARGET is a URL, host[:port], a saved page, - for a page on standard input, or @FILE with one
    target a line and an optional count of GPUs after it. With none, this host is audited.

    Exits 0 for ok, 1 for failing, 2 for bad usage, 3 for unknown.
    """
    output = None if options["output"] == Path("-") else options["output"]
    terminal.check_writable(output)
    access = access_from(options)
    inventory = _only(options["node"], _inventory(options, access))
    policy = Policy(options["collect_interval"], options["timeout"], options["quick"])
    demands = Demands(options["expect_total"], options["strict"])

    report = asyncio.run(run_audit(inventory, access, policy, demands, options["concurrency"]))
    terminal.publish(report, options["format"], output)
    context.exit(terminal.EXIT_CODES[report.verdict])


async def run_audit(
    inventory: Inventory,
    access: Access,
    policy: Policy,
    demands: Demands,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> Report:
    async with open_http(policy.timeout) as http:
        run = Audit(inventory.nodes, lambda it: scrape(http, it.url, access), policy, concurrency)
        shown = terminal.with_progress(run.run(), lambda: run.decided, len(inventory.nodes))
        if not await terminal.until_interrupted(shown):
            click.echo("Interrupted: this is what is known so far.", err=True)
    return conclude(inventory, run.diagnoses(), demands, datetime.now(UTC))


def _inventory(options: dict[str, Any], access: Access) -> Inventory:
    scheme = "https" if access.tls else "http"
    defaults = Defaults(scheme, options["exporter_port"], options["expect_gpus"])
    targets = options["targets"]
    this_host = [f"{scheme}://127.0.0.1:{defaults.port}"]
    named = target_inventory(targets or this_host, defaults, sys.stdin.buffer)
    if targets and options["platform"] == "auto":
        return named
    if len(named.nodes) != 1:
        raise InputError("--platform local takes one target at most: this host's exporter")
    node = named.nodes[0] if targets else replace(named.nodes[0], name=socket.gethostname())
    return local_inventory(node, options["host_root"])


def _only(names: Sequence[str], inventory: Inventory) -> Inventory:
    if not names:
        return inventory
    if unknown := set(names) - {node.name for node in inventory.nodes}:
        raise InputError(f"--node: there is no GPU node named {listed(sorted(unknown))}")
    return replace(inventory, nodes=tuple(node for node in inventory.nodes if node.name in names))
