"""`gpuvigil demo`."""

import asyncio
import shlex
import sys
from pathlib import Path

import click

from gpuvigil.cli import terminal
from gpuvigil.cli.audit import attend
from gpuvigil.cli.options import OUTPUT
from gpuvigil.clients.access import Access
from gpuvigil.clients.http import open_http
from gpuvigil.core.findings import Kind
from gpuvigil.core.inventory import Exporter, Inventory, Node
from gpuvigil.core.policy import Policy
from gpuvigil.core.report import Demands, Report
from gpuvigil.core.words import span
from gpuvigil.fleet.audit import Audit
from gpuvigil.platforms.fixed import FixedPlatform
from gpuvigil.sim.demo import COLLECT_INTERVAL, GPUS_PER_NODE, Role, demo_fleet
from gpuvigil.sim.exporter import SimExporter, serving


@click.command(short_help="Audit a simulated fleet. Needs no GPU.")
@click.option(
    "--output",
    "-o",
    type=OUTPUT,
    default="gpuvigil-demo.html",
    show_default=True,
    help="Where to write the HTML report.",
)
@click.option("--serve", is_flag=True, help="Leave the fleet up until Ctrl-C, to try commands on.")
@click.pass_context
def demo(context: click.Context, output: Path, serve: bool) -> None:
    """Audit a simulated fleet of real HTTP servers on loopback. Needs no GPU.

    Exits 0 if the audit found each planted fault and nothing else.
    """
    terminal.check_writable(output)
    context.exit(0 if asyncio.run(_run(output, serve)) else 1)


async def _run(output: Path, serve: bool) -> bool:
    fleet, roles = demo_fleet()
    _introduce(fleet, roles)
    policy = Policy(COLLECT_INTERVAL)
    async with serving(fleet), open_http(policy.timeout) as http:
        nodes = [Node(it.name, Exporter(it.url), GPUS_PER_NODE, "the simulation") for it in fleet]
        inventory = Inventory("demo", "a simulated fleet", tuple(nodes))
        report = await attend(Audit(FixedPlatform(inventory, http, Access()), policy), Demands())
        terminal.publish(report, "table")
        terminal.publish(report, "html", output)
        right = _compare(report, roles)
        click.echo(f"The HTML report is {output}")
        if serve:
            _invite(fleet, output.with_name(f"{output.stem}-targets.txt"))
            await terminal.until_interrupted(asyncio.Event().wait())
    return right


def _introduce(fleet: list[SimExporter], roles: list[Role]) -> None:
    click.echo(f"Simulating {len(fleet)} nodes of {GPUS_PER_NODE} GPUs. Every /health says OK.")
    for title, broken in (("Broken:", True), ("Healthy, though they look broken:", False)):
        click.echo(f"\n{title}")
        for role in roles:
            if bool(role.fault) == broken:
                click.echo(f"  {role.exporter.name} {role.story}")
    click.echo("\nThe audit is told none of this.\n")


def _compare(report: Report, roles: list[Role]) -> bool:
    planted = {(role.exporter.name, role.fault) for role in roles if role.fault}
    found = {
        (node.name, finding.code)
        for node in report.nodes
        for finding in node.findings
        if finding.kind is not Kind.NOTE
    }
    click.echo(
        f"\nFound {len(found & planted)} of {len(planted)} planted faults, "
        f"with {len(found - planted)} other findings."
    )
    return found == planted


def _invite(fleet: list[SimExporter], targets: Path) -> None:
    lines = [f"{exporter.url} {GPUS_PER_NODE}  # {exporter.name}\n" for exporter in fleet]
    terminal.write_file(targets, "".join(lines))
    program = "gpuvigil" if sys.argv[0].endswith(".py") else sys.argv[0]
    audit = [program, "audit", f"@{targets}", "--collect-interval", span(COLLECT_INTERVAL)]
    click.echo("\nThe fleet stays up until Ctrl-C. In another terminal, in this folder, try:")
    click.echo(f"  {shlex.join(audit)}")
    click.echo(f"  curl -s {fleet[0].url} | {shlex.quote(program)} audit -")
