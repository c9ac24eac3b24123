"""Runs `gpuvigil watch` as a process: sets its limits, and prints its log and events."""

import asyncio
import json
import logging
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import msgspec
from msgspec.structs import replace

from gpuvigil.app.fleet import open_fleet
from gpuvigil.app.garbage import collect_garbage
from gpuvigil.app.output import never_wait_for_readers
from gpuvigil.app.signals import until_interrupted
from gpuvigil.app.watch import WatchApp
from gpuvigil.config.fleet import Config, PlatformConfig
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.events import Event
from gpuvigil.fleet.other_fleet import OtherFleetError
from gpuvigil.report.times import stamp

log = logging.getLogger(__name__)

_ENOUGH_FILES = 65_536


def run_watch(config: Config) -> None:
    # Until the watch can reload, SIGHUP must not end it.
    signal.signal(signal.SIGHUP, lambda *_: None)
    never_wait_for_readers()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # Each agent takes one connection for as long as the watch runs.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, _ENOUGH_FILES), most_files))
    # While a thread builds a page, the loop waits this long after each system call.
    sys.setswitchinterval(0.0002)
    asyncio.run(until_interrupted(_run(config)))


async def _run(config: Config) -> None:
    name = _name_of(config.platform)
    # It ends only by an exception.
    try:
        await _watch(config, name)
    except* OtherFleetError:
        log.warning(
            "the ledger here belongs to a watch of other nodes, so this one has its own. "
            "Give --fleet=%s to `status` and `release`, and here if you change the targets.",
            name,
        )
    await _watch(replace(config, platform=replace(config.platform, fleet=name)), name)


async def _watch(config: Config, name: str) -> None:
    """Raises OtherFleetError, also if it has had a ledger of that name before."""
    async with open_fleet(config) as (backend, query_coverage), asyncio.TaskGroup() as tasks:
        may_move = False
        # With the chart's permissions, it could not read a ledger of another name.
        with suppress(PlatformError):
            if not config.platform.fleet and await backend.store.has_fleet(name):
                raise OtherFleetError
            may_move = not config.platform.fleet
        app = WatchApp(backend, config, _print, query_coverage)
        tasks.create_task(collect_garbage(config.watch.interval, app.count_nodes))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, app.reload)
        await app.run(may_move=may_move)


def _name_of(platform: PlatformConfig) -> str:
    lists = (f"@{Path(it[1:]).absolute()}" if it[:1] == "@" else it for it in platform.targets)
    source = platform.name, sorted(lists), os.environ.get("SLURM_CONF")
    chosen = source, sorted(platform.nodes), msgspec.to_builtins(platform.selector)
    return f"{crc32(json.dumps(chosen).encode()):08x}"


def _print(event: Event) -> None:
    line = json.dumps({"time": stamp(time.time()), **msgspec.to_builtins(event)})
    if sys.stdout:
        sys.stdout.write(f"{line}\n")
