"""Stores what the checks remember, such as which links were up. It is a stored format."""

import logging
from contextlib import suppress

import msgspec
from msgspec import Struct

from gpuvigil.core.checks.tracker import CheckMemory
from gpuvigil.core.errors import PlatformError
from gpuvigil.node.state import StateFolder

log = logging.getLogger(__name__)

VERSION = 1
AGENTS_FILE, HEALTHCHECKS_FILE = "checks.json", "healthcheck-checks.json"


class _Head(Struct):
    version: int
    node: str


class _Stored(_Head):
    released: float
    memory: CheckMemory


class _Releases(Struct):
    released: dict[str, float] = {}


class CheckFile:
    def __init__(self, state: StateFolder, name: str, node: str) -> None:
        self.trouble: str | None = None
        """Why the last write failed."""
        self._state, self._name, self._node = state, name, node
        self._released = 0.0
        self._ledger_changed = 0

    @property
    def is_there(self) -> bool:
        return self._state.changed_at(self._name) > 0

    def load(self) -> CheckMemory | None:
        """Load the file. An unreadable one is copied to `*.unread` before it is overwritten."""
        stored, loss = self._state.load(self._name, _Stored, VERSION)
        if loss:
            log.warning(
                "%s, so a link or a port that was lost before this start may be missed", loss
            )
        self._released = stored.released if stored else 0.0
        return stored.memory if stored else None

    def encoded(self, memory: CheckMemory) -> bytes:
        return msgspec.json.encode(_Stored(VERSION, self._node, self._released, memory))

    def save(self, data: bytes) -> None:
        try:
            self._state.write(self._name, data)
            self.trouble = None
        except PlatformError as error:
            self.trouble = str(error)

    def was_released(self) -> bool:
        """Return whether `gpuvigil release` has run for this node since the last call."""
        ledgers = self._state.ledgers()
        if (changed := sum(map(self._state.changed_at, ledgers))) == self._ledger_changed:
            return False
        before, self._ledger_changed = self._released, changed
        with suppress(PlatformError, msgspec.DecodeError, UnicodeError, RecursionError):
            texts = (self._state.read(it) or b"{}" for it in ledgers)
            found = (msgspec.json.decode(it, type=_Releases).released for it in texts)
            self._released = max(
                (it[self._node] for it in found if self._node in it), default=before
            )
        return self._released != before


def checked_nodes(state: StateFolder) -> set[str]:
    """Return the name of this host, if an agent or a health check uses this folder."""
    names = set()
    for name in (AGENTS_FILE, HEALTHCHECKS_FILE):
        with suppress(PlatformError, msgspec.DecodeError, UnicodeError, RecursionError):
            names.add(msgspec.json.decode(state.read(name) or b"", type=_Head).node)
    return names
