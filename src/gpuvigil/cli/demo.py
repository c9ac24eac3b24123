"""`gpuvigil demo`."""

import asyncio
import shlex
import sys
import time
from pathlib import Path

import click

from gpuvigil.cli import terminal
from gpuvigil.cli.audit import attend
from gpuvigil.cli.options import OUTPUT
from gpuvigil.clients.http import open_http
from gpuvigil.control.attempts import Attempts
from gpuvigil.control.keeper import Keeper
from gpuvigil.control.repairer import Repairer
from gpuvigil.core.budget import Budget
from gpuvigil.core.events import Event
from gpuvigil.core.findings import Code, Kind
from gpuvigil.core.ledger import Outcome
from gpuvigil.core.policy import Policy
from gpuvigil.core.repair import Pace
from gpuvigil.core.report import Demands, Report
from gpuvigil.core.words import span
from gpuvigil.fleet.audit import Audit
from gpuvigil.fleet.watch import Settings, Watch
from gpuvigil.sim.demo import COLLECT_INTERVAL, DEAF, GPUS_PER_NODE, Part, demo_fleet, running
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.platform import MemoryStore, SimPlatform

_SWEEP = 0.25
_PACE = Pace(step_timeout=20, grace=5)


@click.command(short_help="Audit and repair a simulated fleet. Needs no GPU.")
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
    """Audit a simulated fleet of real servers on loopback, then repair its deaf hostengine.

    Exits 0 if the audit found each planted fault and nothing else, and the repair worked.
    """
    terminal.check_writable(output)
    context.exit(0 if asyncio.run(_run(output, serve)) else 1)


async def _run(output: Path, serve: bool) -> bool:
    fleet, parts = demo_fleet()
    _introduce(fleet, parts)
    policy = Policy(COLLECT_INTERVAL)
    async with running(fleet), open_http(policy.timeout) as http:
        platform = SimPlatform(fleet, http, GPUS_PER_NODE, grace=_PACE.grace)
        report = await attend(Audit(platform, policy), Demands())
        terminal.publish(report, "table")
        terminal.publish(report, "html", output)
        worked = _compare(report, parts) and await _repair(platform)
        click.echo(f"\nThe audit's HTML report is {output}")
        if serve:
            _invite(fleet, output.with_name(f"{output.stem}-targets.txt"))
            await terminal.until_interrupted(asyncio.Event().wait())
    return worked


def _introduce(fleet: list[SimHost], parts: list[Part]) -> None:
    click.echo(f"Simulating {len(fleet)} nodes of {GPUS_PER_NODE} GPUs. Every /health says OK.")
    for title, broken in (("Broken:", True), ("Healthy, though they look broken:", False)):
        click.echo(f"\n{title}")
        for part in parts:
            if bool(part.faults) == broken:
                click.echo(f"  {part.host.name} {part.story}")
    click.echo("\nThe audit is told none of this.\n")


def _compare(report: Report, parts: list[Part]) -> bool:
    planted = {part.host.name: part.faults for part in parts if part.faults}
    found: dict[str, tuple[Code, ...]] = {}
    for node in report.nodes:
        if codes := tuple(it.code for it in node.findings if it.kind is not Kind.NOTE):
            found[node.name] = codes
    right = len(found.items() & planted.items())
    click.echo(
        f"\nFound {right} of {len(planted)} planted faults, "
        f"with {len(found) - right} other findings."
    )
    return found == planted


async def _repair(platform: SimPlatform) -> bool:
    click.echo(f"\nNow `gpuvigil watch --repair --node {DEAF}`, sped up:\n")
    ended = asyncio.Future[str]()

    def show(event: Event) -> None:
        click.echo(f"  {event.action or event.event:18} {event.code:16}  {event.detail}")
        if event.action in tuple(Outcome):
            ended.set_result(event.action or "")

    store, settings = MemoryStore(), Settings(_SWEEP, _PACE.grace, only=[DEAF])
    sight = Watch(platform, Policy(COLLECT_INTERVAL, settle=1), settings, show, time.time)
    attempts = Attempts(sight, platform, Keeper(store, time.time), show, _PACE)
    async with asyncio.TaskGroup() as tasks:
        loops = sight.run(), Repairer(attempts, Budget(), store).run(_SWEEP)
        watching = [tasks.create_task(loop) for loop in loops]
        outcome = await ended
        for task in watching:
            task.cancel()
    return outcome == Outcome.CURED


def _invite(fleet: list[SimHost], targets: Path) -> None:
    lines = [f"{host.exporter.url} {GPUS_PER_NODE}  # {host.name}\n" for host in fleet]
    terminal.write_file(targets, "".join(lines))
    program = "gpuvigil" if sys.argv[0].endswith(".py") else sys.argv[0]
    interval = span(COLLECT_INTERVAL)
    these = [f"@{targets}", "--collect-interval", interval]
    state = ["--state-dir", str(targets.with_name("gpuvigil-demo-state"))]
    click.echo("\nThe fleet stays up until Ctrl-C. In another terminal, in this folder, try:")
    click.echo(f"  {shlex.join([program, 'audit', *these])}")
    click.echo(f"  {shlex.join([program, 'watch', *these, '--interval', interval, *state])}")
    click.echo(f"  curl -s {fleet[0].exporter.url} | {shlex.quote(program)} audit -")
