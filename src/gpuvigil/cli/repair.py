"""`gpuvigil repair`."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import click

from gpuvigil.cli import terminal
from gpuvigil.cli.fleet import is_kubernetes, is_slurm, open_fleet
from gpuvigil.cli.fleet_options import reach_options
from gpuvigil.cli.options import Options
from gpuvigil.cli.site import site_for_repair
from gpuvigil.cli.state import ledger_options, restart_options, services_from
from gpuvigil.controllers.manual_repair import repair_now
from gpuvigil.controllers.repair_runner import RepairRunner
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.ledger import Outcome
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.remediation.repair_steps import End, RepairTimeouts
from gpuvigil.fleet.watch import Settings, Watch
from gpuvigil.formats.text import printable
from gpuvigil.platforms.kubernetes.client.api import ApiError
from gpuvigil.storage.ledger_client import LedgerClient

_PAUSE = 1.0


@click.command(short_help="Run one ordered cure on a node, now.")
@click.argument("node")
@click.option("--force", is_flag=True, help="Also when only some of its GPUs are dark.")
@restart_options
@ledger_options
@reach_options
def repair(node: str, **options: Any) -> None:
    """Look at NODE, save the evidence, and run one ordered cure, whatever the budgets say.

    It waits for a watch's repairs to end, and holds new ones off. It leaves a paused, faulty or
    hands-off node alone. With --restart-command and no cluster named, NODE is a target.

    Exits 0 if the node is well afterwards, else 1.
    """
    as_target = options["restart_command"] and options["platform"] == "auto"
    named_cluster = any(options[name] for name in ("kubeconfig", "context", "namespace"))
    options["targets"] = (node,) if as_target and not named_cluster else ()
    ends = [End(Outcome.STOPPED, "interrupted")]

    async def run() -> None:
        ends.append(await _repair(node, options))

    asyncio.run(terminal.until_interrupted(run()))
    click.echo(printable(f"{node}: {ends[-1].outcome}: {ends[-1].result}"))
    click.get_current_context().exit(ends[-1].outcome is not Outcome.REPAIRED)


async def _repair(name: str, options: Options) -> End:
    detection = DetectionConfig(options["collect_interval"], options["timeout"])
    last_said, acts = "", list[Event]()

    def say(news: str) -> None:
        nonlocal last_said
        if news != last_said:
            click.echo(f"{time.strftime('%H:%M:%S')} {printable(last_said := news)}", err=True)

    def emit(event: Event) -> None:
        if event.event is EventType.ACTED:
            acts.append(event)
            if event.action not in tuple(Outcome):
                say(event.detail)

    async with open_fleet(options, detection, services_from(options)) as (platform, _):
        site = await site_for_repair(platform, options)
        ledger_client = LedgerClient(site.store)
        view = Watch(platform, detection, Settings(only=[name]), emit, ledger_client.clock)
        view.adopt(await ledger_client.read())
        inventory = await view.take_inventory()
        if all(node.name != name for node in inventory.nodes):
            where = "the cluster" if is_kubernetes(options) or is_slurm(options) else "this host"
            gap = inventory.findings[0].evidence if inventory.findings else None
            raise InputError(gap or f"{where} has no GPU node named {name}")

        timeouts = RepairTimeouts(options["step_timeout"], options["grace"])
        runner = RepairRunner(view, platform, ledger_client, emit, timeouts, force=options["force"])
        end = await repair_now(runner, name, _PAUSE, say)
        if site.node_events:
            with suppress(ApiError):
                for event in acts:
                    await site.node_events.post(event)
        return end
