"""Reads what `gpuvigil status` shows."""

import time
from collections.abc import Callable

from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.platforms.registry import factory_for
from gpuvigil.report.status import Marks, shifted
from gpuvigil.storage.ledger_client import LedgerClient


async def read_status(
    config: Config, node: str | None, warn: Callable[[str], None]
) -> tuple[Ledger, Marks, str | None]:
    """Return the ledger, our marks, and why all actions are switched off, if they are."""
    marks = Marks()
    async with factory_for(config).open_saved_state(config) as saved:
        client = LedgerClient(saved.store)
        ledger = shifted(await client.read(), time.time() - client.clock())
        try:
            if saved.isolator:
                blockers = (await saved.isolator.isolation_state()).blockers
                known = {node, *ledger.counts, *ledger.quarantines, *saved.isolator.marks()}
                left_alone = {name: it.detail for name, it in blockers.items() if name in known}
                marks = Marks(saved.isolator.marks(), left_alone)
        except PlatformError as error:
            if ledger.quarantines or saved.has_marks_of_nodes:
                warn(f"The taints, cordons and drains cannot be read: {error}")
    return ledger, marks, client.switched_off
