"""Stores the ledger in a file, and elects the leader with a file lock. Not used on Kubernetes."""

import asyncio
import fcntl
import hashlib
import logging
import math
from pathlib import Path
from typing import IO

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import StoredLedger
from gpuvigil.core.text import span
from gpuvigil.node.state import LEAD_LOCK, LEDGER, StateFolder, is_in_place

log = logging.getLogger(__name__)


class FileStore:
    """Methods raise PlatformError."""

    def __init__(self, folder: Path, fleet: str = "") -> None:
        self.folder = folder
        self._prefix = _prefix_of(fleet)
        self._files = StateFolder(folder)
        self._lock: IO[str] | None = None

    @property
    def held(self) -> bool:
        """Whether we are the leader.

        If the lock file was deleted, another watch may have a new one.
        """
        return self._lock is not None and is_in_place(self._lock)

    async def load(self) -> StoredLedger:
        data = self._files.read(self._prefix + LEDGER)
        text = None if data is None else data.decode(errors="replace")
        return StoredLedger(text, _revision(data), self._paused(), self._files.now())

    async def save(self, text: str, revision: str | None) -> bool:
        with self._files.locked("ledger.lock"):
            if _revision(self._files.read(self._prefix + LEDGER)) != revision:
                return False
            self._files.write(self._prefix + LEDGER, text.encode())
        return True

    async def read_document(self, name: str) -> bytes | None:
        return self._files.read(self._prefix + name)

    async def write_document(self, name: str, data: bytes) -> None:
        with self._files.locked("ledger.lock"):
            self._files.write(self._prefix + name, data)

    async def has_fleet(self, name: str) -> bool:
        return bool(self._files.changed_at(_prefix_of(name) + LEDGER))

    async def keep(self) -> None:
        """Take the lock when it is free, and keep it. The kernel frees it if we die."""
        said, lock = False, self._prefix + LEAD_LOCK
        while True:
            try:
                with self._files.locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB) as self._lock:
                    said = False
                    while self.held:  # noqa: ASYNC110 (nothing tells of a deletion)
                        await asyncio.sleep(1)
                log.warning("%s was deleted, so the leader is elected again", self.folder / lock)
            except PlatformError as error:
                if not said:
                    log.warning("standby: another watch may be the leader (%s)", error)
                said = True
            finally:
                self._lock = None
            await asyncio.sleep(1)

    def _paused(self) -> str | None:
        left = self._files.pause_left()
        if math.isinf(left):
            return f"{self.folder}/pause.json is there but unreadable; `gpuvigil resume` removes it"
        return f"`gpuvigil pause` is active for another {span(left)}" if left else None


def _prefix_of(fleet: str) -> str:
    return fleet and f"fleet-{fleet}."


def _revision(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()
