"""Stores a large fleet's GPU counts beside the ledger, which keeps only the later changes.

The document is a stored format. It is written before the ledger drops what it has.
"""

import gzip
import logging
from zlib import crc32

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Store
from gpuvigil.core.model.ledger import Count, Ledger
from gpuvigil.storage.documents import read_document

log = logging.getLogger(__name__)

VERSION = 1
COUNTS = "counts.json.gz"
_MOST_IN_THE_LEDGER = 500
_CHECK_EVERY = 300.0
_REMOVED = Count("", 0)


class _Columns(Struct):
    """Like values side by side compress best."""

    version: int
    names: list[str] = []
    machines: list[str] = []
    gpus: list[int] = []
    intervals: list[int] = []


class CountsDocument:
    """Methods raise PlatformError."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._checksum, self._written, self._checked_at = "", b"", 0.0
        self._counts: dict[str, Count] = {}
        self._intervals: dict[str, int] = {}

    async def restore(self, now: float) -> None:
        """Now and then, write the document again if it was deleted or overwritten."""
        if self._written and now - self._checked_at > _CHECK_EVERY:
            self._checked_at = now
            if await self._store.read_document(COUNTS) != self._written:
                await self._store.write_document(COUNTS, self._written)

    async def joined(self, stored: Ledger) -> Ledger:
        """Return the ledger with all of its counts."""
        checksum = stored.counts_stored or ""
        if checksum != self._checksum:
            data = await self._store.read_document(COUNTS) if checksum else None
            if checksum and not data:
                log.warning("%s was deleted, so the GPU counts are learnt again", COUNTS)
            found = read_document(data, COUNTS, _Columns, VERSION) if data else _Columns(VERSION)
            self._adopt(found, checksum)
            # After a crash between the two writes, the document is newer than the ledger knows.
            self._written = data if data and _sum_of(data) == checksum else b""
        if not checksum:
            return stored
        counts, intervals = self._counts | stored.counts, self._intervals | (stored.intervals or {})
        for name in (name for name, it in stored.counts.items() if it == _REMOVED):
            del counts[name]
        intervals = {name: it for name, it in intervals.items() if it}
        return replace(stored, counts=counts, intervals=intervals or UNSET, counts_stored=UNSET)

    async def split(self, ledger: Ledger) -> Ledger:
        """Return the ledger as it is stored. If it has many changes, write the document first."""
        known, intervals = self._counts, ledger.intervals or {}
        counts = {name: it for name, it in ledger.counts.items() if known.get(name) is not it}
        counts = {name: it for name, it in counts.items() if known.get(name) != it}
        counts |= dict.fromkeys(known.keys() - ledger.counts.keys(), _REMOVED)
        changed = dict(intervals.items() - self._intervals.items())
        changed |= dict.fromkeys(self._intervals.keys() - intervals.keys(), 0)
        if len(counts) + len(changed) > _MOST_IN_THE_LEDGER:
            await self._write(ledger)
            counts, changed = {}, {}
        if not self._checksum:
            return ledger
        return replace(
            ledger, counts=counts, intervals=changed or UNSET, counts_stored=self._checksum
        )

    async def _write(self, ledger: Ledger) -> None:
        names, intervals = sorted(ledger.counts), ledger.intervals or {}
        counts = [ledger.counts[name] for name in names]
        columns = _Columns(
            VERSION,
            names,
            [it.machine for it in counts],
            [it.gpus for it in counts],
            [intervals.get(name, 0) for name in names],
        )
        data = gzip.compress(msgspec.json.encode(columns), 4, mtime=0)
        await self._store.write_document(COUNTS, data)
        self._adopt(columns, _sum_of(data))
        self._written = data

    def _adopt(self, columns: _Columns, checksum: str) -> None:
        try:
            counts = map(Count, columns.machines, columns.gpus)
            self._counts = dict(zip(columns.names, counts, strict=True))
            intervals = zip(columns.names, columns.intervals, strict=True)
            self._intervals = {name: it for name, it in intervals if it}
        except ValueError:
            raise PlatformError(f"cannot read {COUNTS}: its lists differ in length") from None
        self._checksum = checksum


def _sum_of(data: bytes) -> str:
    return f"{crc32(data):08x}"
