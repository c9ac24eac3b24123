"""Runs `gpuvigil release`."""

from collections.abc import Callable

from gpuvigil.config.fleet import Config
from gpuvigil.controllers.release import release
from gpuvigil.platforms.registry import factory_for
from gpuvigil.storage.ledger_client import LedgerClient


async def run_release(
    config: Config, node: str | None, gpu: str | None, say: Callable[[str], None]
) -> bool:
    """Return whether every mark was removed. With no node, release all nodes."""
    async with factory_for(config).open_saved_state(config) as saved:
        return await release(LedgerClient(saved.store), saved.isolator, node, gpu, say)
