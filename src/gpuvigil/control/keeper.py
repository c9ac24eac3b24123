"""Reads and changes the ledger. Every change is a compare-and-set, so none is lost."""

import asyncio
from collections.abc import Callable

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.ledger import Ledger
from gpuvigil.core.platform import Snapshot, Store
from gpuvigil.formats.ledger import read_ledger, write_ledger
from gpuvigil.formats.text import UnreadableError

_MOST_TRIES = 8


class Keeper:
    """Both methods raise PlatformError. A ledger that cannot be read is never overwritten."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.ledger = Ledger()
        """As last read or written."""
        self.switched_off: str | None = None
        self._store = store
        self._turn = asyncio.Lock()

    async def read(self) -> Ledger:
        async with self._turn:
            await self._load()
            return self.ledger

    async def change(self, edit: Callable[[Ledger], Ledger | None]) -> bool:
        """False if `edit` declines, by giving None. It may be called more than once."""
        async with self._turn:
            for _ in range(_MOST_TRIES):
                snapshot = await self._load()
                if (edited := edit(self.ledger)) is None:
                    return False
                if await self._store.save(write_ledger(edited, self.clock()), snapshot.revision):
                    self.ledger = edited
                    return True
        raise PlatformError("cannot write the ledger: others keep changing it")

    async def _load(self) -> Snapshot:
        snapshot = await self._store.load()
        try:
            self.ledger = read_ledger(snapshot.text)
        except UnreadableError as error:
            raise PlatformError(f"cannot read the ledger: {error}") from None
        self.switched_off = snapshot.switched_off
        return snapshot
