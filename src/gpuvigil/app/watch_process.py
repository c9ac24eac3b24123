"""Runs `gpuvigil watch` as a process: sets its limits, and prints its log and events."""

import asyncio
import gc
import json
import logging
import resource
import signal
import sys
import time
from contextlib import suppress

import msgspec

from gpuvigil.app.fleet import open_fleet
from gpuvigil.app.output import never_wait_for_readers
from gpuvigil.app.signals import until_interrupted
from gpuvigil.app.watch import WatchApp
from gpuvigil.config.fleet import Config
from gpuvigil.core.model.events import Event
from gpuvigil.report.times import stamp

_SWEEPS_PER_COLLECTION = 40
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
    asyncio.run(until_interrupted(_run(config)))


async def _run(config: Config) -> None:
    async with open_fleet(config) as (backend, query_coverage), asyncio.TaskGroup() as tasks:
        tasks.create_task(_collect_garbage(config.watch.interval))
        app = WatchApp(backend, config, _print, query_coverage)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, app.reload)
        await app.run()


async def _collect_garbage(interval: float) -> None:
    """Collect on a timer, since a sweep replaces many small values and leaves few cycles."""
    gc.set_threshold(50_000)
    while True:
        await asyncio.sleep(_SWEEPS_PER_COLLECTION * interval)
        gc.collect()


def _print(event: Event) -> None:
    line = json.dumps({"time": stamp(time.time()), **msgspec.to_builtins(event)})
    if sys.stdout:
        sys.stdout.write(f"{line}\n")
