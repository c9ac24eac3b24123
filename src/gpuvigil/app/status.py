"""Reads and shows `gpuvigil status`, once or again and again."""

import asyncio
import shutil
import sys
import time
from collections.abc import Callable
from itertools import accumulate

import click
from msgspec.structs import replace

from gpuvigil.app.signals import until_interrupted
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.overview import Overview
from gpuvigil.formats.text import printable
from gpuvigil.platforms.backend import SavedState
from gpuvigil.platforms.registry import factory_for
from gpuvigil.report.times import Stamps
from gpuvigil.storage.ledger_client import LedgerClient
from gpuvigil.storage.status_json import load_status

_REFRESH = 2.0
# Reading the marks lists every node of the cluster.
_NODES_PER_SECOND = 100
_CLEAR_SCREEN = "\x1b[H\x1b[2J"

Render = Callable[[Overview, Stamps, str | None], str]
Warn = Callable[[str], None]


async def status_text(config: Config, node: str | None, render: Render, warn: Warn) -> str:
    async with factory_for(config).open_saved_state(config) as saved:
        return (await _text(saved, config, node, render, warn))[0]


async def follow_status(config: Config, node: str | None, render: Render) -> None:
    """Show the status until Ctrl-C. An error after the first read is shown in its place."""

    async def follow(saved: SavedState) -> None:
        warnings: list[str] = []
        text, nodes = await _text(saved, config, node, render, warnings.append)
        while True:
            _show("".join(f"{printable(it)}\n" for it in warnings) + text)
            await asyncio.sleep(max(_REFRESH, nodes / _NODES_PER_SECOND))
            warnings.clear()
            try:
                text, nodes = await _text(saved, config, node, render, warnings.append)
            except PlatformError as error:
                text = f"The status cannot be read now: {printable(str(error))}\n"

    async with factory_for(config).open_saved_state(config) as saved:
        await until_interrupted(follow(saved))


async def read_overview(
    saved: SavedState, config: Config, node: str | None, warn: Warn
) -> Overview:
    """Raises PlatformError if the ledger cannot be read. Other gaps go to `warn`."""
    client = LedgerClient(saved.store)
    ledger = await client.read()
    overview = Overview(
        ledger, client.clock(), switched_off=client.switched_off, flags=config.ledger_flags
    )
    try:
        overview = replace(overview, watch=await load_status(saved.store))
    except PlatformError as error:
        warn(f"The watch's findings are not shown: {error}")
    try:
        if saved.isolator:
            isolation, marks = await saved.isolator.isolation_state(), saved.isolator.marks()
            known = {node, *ledger.counts, *ledger.quarantines, *marks}
            left_alone = {
                name: it.detail for name, it in isolation.blockers.items() if name in known
            }
            overview = replace(
                overview, marks=marks, left_alone=left_alone, platform_nodes=isolation.machines
            )
    except PlatformError as error:
        if ledger.quarantines or saved.has_marks_of_nodes:
            warn(f"The taints, cordons and drains cannot be read: {error}")
    return overview


async def _text(
    saved: SavedState, config: Config, node: str | None, render: Render, warn: Warn
) -> tuple[str, int]:
    """Return the status, and how many nodes were listed for it."""
    overview = await read_overview(saved, config, node, warn)
    text = render(overview, Stamps(time.time() - overview.now), node and overview.resolve(node))
    return text, len(overview.platform_nodes)


def _show(text: str) -> None:
    if sys.stdout.isatty():
        # The top has the summary and the worst nodes, so it must not scroll away.
        columns, rows = shutil.get_terminal_size()
        lines = text.splitlines()
        heights = accumulate(-(-len(line) // columns) or 1 for line in lines)
        fitting = [line for line, height in zip(lines, heights, strict=True) if height < rows]
        text = _CLEAR_SCREEN + "\n".join(fitting)
    click.echo(text, color=True)
