"""`gpuvigil watch`."""

import asyncio
import gc
import json
import logging
import resource
import sys
import time
from contextlib import suppress
from typing import Any

import click
import msgspec

from gpuvigil.app.output import never_wait_for_readers
from gpuvigil.app.watch import Orders, WatchApp
from gpuvigil.cli import terminal
from gpuvigil.cli.fleet import open_fleet
from gpuvigil.cli.fleet_options import fleet_options
from gpuvigil.cli.options import Address, Duration, Options, Size
from gpuvigil.cli.site import site_for_watch
from gpuvigil.cli.state import ledger_options, restart_options, services_from
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.events import Event
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import AuditRequirements
from gpuvigil.core.remediation.budget import Budget
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.core.remediation.repair_steps import RepairTimeouts
from gpuvigil.fleet.watch import Settings
from gpuvigil.platforms.static.platform import StaticPlatform
from gpuvigil.report.status import stamp

_BUDGET = Budget()
_PERCENT = click.FloatRange(0, 100, min_open=True)
_SWEEPS_PER_COLLECTION = 40
_ENOUGH_FILES = 65_536


@click.command(
    short_help="Audit for ever; repair dark nodes and quarantine broken GPUs if asked.",
    context_settings={"show_default": True},
    epilog="Every option has a variable, such as GPUVIGIL_WATCH_INTERVAL.",
)
@click.option("--repair", is_flag=True, help="Restart hostengines and exporters where that helps.")
@click.option("--quarantine", is_flag=True, help="Keep new work off broken GPUs.")
@click.option(
    "--hold",
    type=Duration(allow_zero=True),
    default="5m",
    help="How long a GPU must stay well before its quarantine is lifted.",
)
@click.option(
    "--max-quarantine-percent",
    type=_PERCENT,
    default=QuarantineConfig().percent,
    help="Of the GPU nodes, in quarantine at a time. One node always may be.",
)
@click.option("--interval", type=Duration(), default="15s", help="Time between sweeps.")
@click.option(
    "--listen",
    default="127.0.0.1:9401",
    type=Address(),
    help="For /, /report, /metrics and /healthz.",
)
@click.option(
    "--memory-ceiling",
    type=Size(),
    help="What a leak is measured against.  [default: the container's limit]",
)
@click.option(
    "--max-concurrent-percent",
    type=_PERCENT,
    default=_BUDGET.concurrent_percent,
    help="Of the nodes, in repair at a time. It rounds up.",
)
@click.option(
    "--max-attempts",
    type=click.IntRange(1),
    default=_BUDGET.per_node_per_day,
    help="For one node in a day.",
)
@click.option(
    "--max-per-hour",
    type=click.IntRange(1),
    default=_BUDGET.per_hour,
    help="Attempts in the fleet.",
)
@click.option(
    "--outage-percent",
    type=_PERCENT,
    default=_BUDGET.outage_percent,
    help="With this many nodes failing, go on only if a first repair helps.",
)
@click.option(
    "--lease-duration", type=Duration(), default="15s", help="Until a dead leader is replaced."
)
@restart_options
@ledger_options
@fleet_options
def watch(**options: Any) -> None:
    """Audit for ever, and publish what is seen. Only --repair and --quarantine touch a node.

    Each event is one line of JSON on standard output. TARGETs are as for `gpuvigil audit`.
    """
    never_wait_for_readers()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # Each agent takes a connection for as long as we run.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, _ENOUGH_FILES), most_files))
    asyncio.run(terminal.until_interrupted(_watch(options)))


async def _collect_garbage(interval: float) -> None:
    """By time, not by allocations: a sweep replaces many small values and leaves few cycles."""
    gc.set_threshold(50_000)
    while True:
        await asyncio.sleep(_SWEEPS_PER_COLLECTION * interval)
        gc.collect()


def _print(event: Event) -> None:
    line = json.dumps({"time": stamp(time.time()), **msgspec.to_builtins(event)})
    if sys.stdout:
        sys.stdout.write(f"{line}\n")


async def _watch(options: Options) -> None:
    detection, interval = (
        DetectionConfig(options["collect_interval"], options["timeout"]),
        options["interval"],
    )
    settings = Settings(
        interval,
        options["grace"],
        options["node"],
        options["memory_ceiling"],
        options["concurrency"],
        AuditRequirements(options["expect_total"]),
        options["hold"],
        needs_agent=options["quarantine"],
    )
    budget = Budget(
        options["max_concurrent_percent"],
        options["max_attempts"],
        options["max_per_hour"],
        options["outage_percent"],
    )
    config = QuarantineConfig(options["hold"], options["max_quarantine_percent"])
    timeouts = RepairTimeouts(options["step_timeout"], options["grace"])
    orders = Orders(detection, settings, timeouts, config, budget, options["repair"])
    async with (
        open_fleet(options, detection, services_from(options)) as (platform, query_coverage),
        asyncio.TaskGroup() as tasks,
    ):
        if isinstance(platform, StaticPlatform) and options["repair"] and not platform.command:
            raise InputError("--repair on targets needs --restart-command")
        site = site_for_watch(platform, options)
        tasks.create_task(_collect_garbage(interval))
        await WatchApp(platform, site, orders, _print, query_coverage).run(options["listen"])
