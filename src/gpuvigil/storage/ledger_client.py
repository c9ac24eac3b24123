"""Reads and changes the ledger. Every change is a compare-and-set, so none is lost."""

import asyncio
import math
import time
from collections.abc import Callable

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Store, StoredLedger
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.formats.text import UnreadableError
from gpuvigil.storage.ledger_json import read_ledger, write_ledger

_MOST_TRIES = 8


class LedgerClient:
    """`read` and `change` raise PlatformError. An unreadable ledger is never overwritten."""

    def __init__(self, store: Store, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock or steady_clock()
        self._skew: float | None = None
        self.ledger = Ledger()
        """The ledger as it was last read or written."""
        self.switched_off: str | None = None
        self._store = store
        self._turn = asyncio.Lock()

    def clock(self) -> float:
        """Return the time on the ledger's clock.

        It is set once, from the store. Changing the date on any machine does not move it, so that
        ends no hold and resets no budget.
        """
        return self._clock() + (self._skew or 0)

    async def read(self) -> Ledger:
        async with self._turn:
            await self._load()
            return self.ledger

    async def change(self, edit: Callable[[Ledger], Ledger | None], prune: bool = True) -> bool:
        """Apply `edit`, which may be called more than once. Return False if it returns None.

        Without `prune`, old entries are not removed.
        """
        async with self._turn:
            for _ in range(_MOST_TRIES):
                stored = await self._load()
                if (edited := edit(self.ledger)) is None:
                    return False
                text = write_ledger(edited, self.clock() if prune else -math.inf)
                if await self._store.save(text, stored.revision):
                    self.ledger = edited
                    return True
        raise PlatformError("cannot write the ledger: other processes changed it at every try")

    async def _load(self) -> StoredLedger:
        stored = await self._store.load()
        if self._skew is None and stored.time is not None:
            self._skew = stored.time - self._clock()
        try:
            self.ledger = read_ledger(stored.text)
        except UnreadableError as error:
            raise PlatformError(f"cannot read the ledger: {error}") from None
        self.switched_off = stored.switched_off
        return stored


def steady_clock(
    date: Callable[[], float] = time.time, uptime: Callable[[], float] = time.monotonic
) -> Callable[[], float]:
    """Return a clock that starts at the current date and ignores later changes of the date."""
    booted = date() - uptime()
    return lambda: booted + uptime()
