"""What the agent keeps across its restarts. It is a stored format."""

import logging
import os
from contextlib import suppress

import msgspec
from msgspec import Struct

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import Fault, Unknown
from gpuvigil.node.agent.text_log import Cursor
from gpuvigil.node.state import StateFolder

log = logging.getLogger(__name__)

VERSION = 1


class AgentCheckpoint(Struct, frozen=True, omit_defaults=True):
    version: int
    cursor: Cursor | None = None
    uuids: dict[str, str] = {}
    """By PCI address: a GPU that is lost cannot be asked for its own."""
    faults: tuple[Fault, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    failed_starts: frozenset[str] = frozenset()
    """The GPUs that the driver has failed to start since they last answered."""


class CheckpointFile:
    def __init__(self, state: StateFolder, name: str = "agent.json") -> None:
        self.state = state
        self.saved = AgentCheckpoint(VERSION)
        self.loss: str | None = None
        """Why what an earlier agent knew may be missing."""
        self.trouble: str | None = None
        """Why the last write failed."""
        self._name = name

    def load(self) -> AgentCheckpoint:
        """What cannot be read is set aside and not overwritten."""
        try:
            data = self.state.read(self._name)
        except PlatformError as error:
            data, self.loss = None, str(error)
        if data is not None:
            self._decode(data)
        try:
            self.state.open_nvml_lock().close()
            self.state.check_writable()
        except PlatformError as error:
            self.trouble = str(error)
            # An earlier agent could not have left a file either.
            self.loss = self.loss or (self.trouble if data is None else None)
        return self.saved

    def needs(self, memory: AgentCheckpoint) -> bool:
        is_there = os.path.exists(self.state.folder / self._name)  # noqa: PTH110 - it never raises
        return memory != self.saved or self.trouble is not None or not is_there

    def save(self, memory: AgentCheckpoint) -> None:
        try:
            self.state.write(self._name, msgspec.json.encode(memory))
            self.saved, self.trouble = memory, None
        except PlatformError as error:
            self.trouble = str(error)

    def _decode(self, data: bytes) -> None:
        try:
            memory = msgspec.json.decode(data, type=AgentCheckpoint)
            if memory.version == VERSION:
                self.saved = memory
                return
            trouble = f"has version {memory.version}, and this release reads {VERSION}"
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            trouble = f"is damaged ({error})"
        self.loss = f"{self.state.folder / self._name} {trouble}"
        with suppress(PlatformError):
            self.state.write(aside := f"{self._name}.unread", data)
            log.warning("%s; it is set aside as %s", self.loss, aside)
