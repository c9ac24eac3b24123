"""Runs the demo: an audit of a simulated fleet, and then each of its other parts."""

import asyncio
import logging
import shlex
import sys
import time
from pathlib import Path

import click

from gpuvigil.app.audit import run_with_progress
from gpuvigil.app.demo.gate import show_gate
from gpuvigil.app.demo.slurm import login_pod_audit
from gpuvigil.app.demo.watch import TIMEOUTS, keep_watch, show_history, show_quarantine, show_repair
from gpuvigil.app.signals import until_interrupted
from gpuvigil.clients.http import open_http
from gpuvigil.config.fleet import Config
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import Report
from gpuvigil.core.text import span
from gpuvigil.fleet.audit import Audit
from gpuvigil.report import terminal
from gpuvigil.sim.demo import COLLECT_INTERVAL, GPUS_PER_NODE, DemoNode, demo_fleet, running
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.platform import MemoryStore, SimPlatform


async def run_demo(output: Path, listen: tuple[str | None, int] | None) -> bool:
    fleet, parts = demo_fleet()
    _introduce(fleet, parts)
    detection = DetectionConfig(COLLECT_INTERVAL)
    async with running(fleet) as agents, open_http(detection.timeout) as http:
        platform = SimPlatform(fleet, http, GPUS_PER_NODE, grace=TIMEOUTS.grace, agents=agents)
        report = await run_with_progress(Audit(platform, Config(detection=detection)))
        terminal.publish(report, "table")
        terminal.publish(report, "html", output)
        store, began = MemoryStore(), time.time()
        worked = (
            _compare(report, parts)
            and await show_repair(platform, store)
            and await show_quarantine(platform, store)
            and await asyncio.to_thread(show_gate)
            and await login_pod_audit()
            and await show_history(store, began)
        )
        click.echo(f"\nThe audit's HTML report is {output}")
        if listen:
            _invite(fleet, output.with_name(f"{output.stem}-targets.txt"))
            logging.basicConfig(level=logging.INFO, format="A watch of the fleet is %(message)s")
            await until_interrupted(keep_watch(platform, store, listen))
    return worked


def _introduce(fleet: list[SimHost], parts: list[DemoNode]) -> None:
    click.echo(f"Simulating {len(fleet)} nodes of {GPUS_PER_NODE} GPUs. Every /health says OK.")
    for title, broken in (("Broken:", True), ("Healthy, though they look broken:", False)):
        click.echo(f"\n{title}")
        for part in parts:
            if bool(part.faults) == broken:
                click.echo(f"  {part.host.name} {part.description}")
    click.echo("\nThe audit knows none of this.\n")


def _compare(report: Report, parts: list[DemoNode]) -> bool:
    planted = {part.host.name: part.faults for part in parts if part.faults}
    found: dict[str, tuple[str, ...]] = {}
    for node in report.nodes:
        problems = (it.code for it in node.findings if it.kind is not Kind.NOTE)
        if codes := (*problems, *(it.check for it in node.checks.found)):
            found[node.name] = codes
    right = len(found.items() & planted.items())
    click.echo(
        f"\nFound {right} of {len(planted)} planted faults, "
        f"with {len(found) - right} other findings."
    )
    return found == planted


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
