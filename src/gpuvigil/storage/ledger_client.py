"""Reads and changes the ledger. Every change is a compare-and-set, so none is lost."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Store, StoredLedger
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.formats.text import UnreadableError
from gpuvigil.storage.counts_json import CountsDocument
from gpuvigil.storage.ledger_json import read_ledger, write_ledger

_MOST_TRIES = 8

Edit = Callable[[Ledger], Ledger | None]


@dataclass(eq=False)
class _Change:
    edit: Edit
    is_stored: bool | None = None


class LedgerClient:
    """`read` and `change` raise PlatformError. An unreadable ledger is never overwritten."""

    def __init__(self, store: Store, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock or steady_clock()
        self._skew: float | None = None
        self.ledger = Ledger()
        """The ledger as it was last read or written."""
        self.switched_off: str | None = None
        self._store = store
        self._counts = CountsDocument(store)
        self._parsed: tuple[str | None, Ledger] = None, self.ledger
        self._is_unsure = False
        """A write may have changed the counts beside the ledger, and not the ledger."""
        self._turn = asyncio.Lock()
        self._waiting: list[_Change] = []
        self._loads = self._good_load = 0

    def clock(self) -> float:
        """Return the time on the ledger's clock.

        It is set once, from the store. Changing the date on any machine does not move it, so that
        ends no hold and resets no budget.
        """
        return self._clock() + (self._skew or 0)

    async def read(self) -> Ledger:
        """Those who wait at the same time share one request."""
        loads = self._loads
        async with self._turn:
            if self._good_load <= loads:
                await self._load()
            return self.ledger

    async def restore_counts(self) -> None:
        async with self._turn:
            if not self._is_unsure:
                await self._counts.restore(self.clock())

    async def change(self, edit: Edit, prune: bool = True) -> bool:
        """Apply `edit`, which may be called more than once. Return False if it returns None.

        The edits that wait at the same time are stored with one write. Without `prune`, old entries
        are not removed.
        """
        self._waiting.append(own := _Change(edit))
        try:
            async with self._turn:
                if own.is_stored is None:
                    await self._store_all([*self._waiting], prune)
        finally:
            self._waiting.remove(own)
        return bool(own.is_stored)

    async def _store_all(self, waiting: list[_Change], prune: bool) -> None:
        changes = [it for it in waiting if it.is_stored is None]
        for _ in range(_MOST_TRIES):
            stored, applied = await self._load(), []
            ledger = self.ledger
            for change in (it for it in changes if it in self._waiting):
                edited = change.edit(ledger)
                ledger = edited or ledger
                applied.append((change, edited is not None))
            if any(is_changed for _, is_changed in applied):
                self._is_unsure = True
                stays = await self._counts.split(ledger)
                text = write_ledger(stays, self.clock() if prune else -math.inf)
                if not await self._store.save(text, stored.revision):
                    continue
                self.ledger = ledger
            for change, is_changed in applied:
                change.is_stored = is_changed
            return
        raise PlatformError("cannot write the ledger: other processes changed it at every try")

    async def _load(self) -> StoredLedger:
        self._loads += 1
        stored = await self._store.load()
        if self._skew is None and stored.time is not None:
            self._skew = stored.time - self._clock()
        try:
            # A large ledger takes long to parse, and it seldom changes.
            if stored.text != self._parsed[0] or self._is_unsure:
                self._parsed = stored.text, await self._counts.joined(read_ledger(stored.text))
                self._is_unsure = False
            self.ledger = self._parsed[1]
        except UnreadableError as error:
            raise PlatformError(f"cannot read the ledger: {error}") from None
        self.switched_off, self._good_load = stored.switched_off, self._loads
        return stored


def steady_clock(
    date: Callable[[], float] = time.time, uptime: Callable[[], float] = time.monotonic
) -> Callable[[], float]:
    """Return a clock that starts at the current date and ignores later changes of the date."""
    booted = date() - uptime()
    return lambda: booted + uptime()
