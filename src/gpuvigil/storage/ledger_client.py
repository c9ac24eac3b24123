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
    """Both methods raise PlatformError. A ledger that cannot be read is never overwritten."""

    def __init__(self, store: Store, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock or steady_clock()
        self._skew: float | None = None
        self.ledger = Ledger()
        """As last read or written."""
        self.switched_off: str | None = None
        self._store = store
        self._turn = asyncio.Lock()

    def clock(self) -> float:
        """The ledger's clock. It is set once, from the store, and a change of the date on any
        machine does not move it. So such a change ends no hold and refills no budget."""
        return self._clock() + (self._skew or 0)

    async def read(self) -> Ledger:
        async with self._turn:
            await self._load()
            return self.ledger

    async def change(self, edit: Callable[[Ledger], Ledger | None], prune: bool = True) -> bool:
        """False if `edit` declines, by giving None. It may be called more than once.

        Without `prune`, nothing is dropped for its age."""
        async with self._turn:
            for _ in range(_MOST_TRIES):
                snapshot = await self._load()
                if (edited := edit(self.ledger)) is None:
                    return False
                text = write_ledger(edited, self.clock() if prune else -math.inf)
                if await self._store.save(text, snapshot.revision):
                    self.ledger = edited
                    return True
        raise PlatformError("cannot write the ledger: others keep changing it")

    async def _load(self) -> StoredLedger:
        snapshot = await self._store.load()
        if self._skew is None and snapshot.time is not None:
            self._skew = snapshot.time - self._clock()
        try:
            self.ledger = read_ledger(snapshot.text)
        except UnreadableError as error:
            raise PlatformError(f"cannot read the ledger: {error}") from None
        self.switched_off = snapshot.switched_off
        return snapshot


def steady_clock(
    date: Callable[[], float] = time.time, uptime: Callable[[], float] = time.monotonic
) -> Callable[[], float]:
    """The date as it is now, plus the time that passes."""
    booted = date() - uptime()
    return lambda: booted + uptime()
