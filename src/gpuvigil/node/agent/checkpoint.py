"""Stores the agent's faults and log position in `agent.json`, across restarts. A stored format."""

import msgspec
from msgspec import Struct

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import Fault, Unknown
from gpuvigil.node.agent.text_log import Cursor
from gpuvigil.node.state import StateFolder

VERSION = 1


class AgentCheckpoint(Struct, frozen=True, omit_defaults=True):
    version: int
    cursor: Cursor | None = None
    uuids: dict[str, str] = {}
    """GPU UUIDs by PCI address. A lost GPU cannot be asked for its UUID."""
    faults: tuple[Fault, ...] = ()
    unknowns: tuple[Unknown, ...] = ()
    failed_starts: frozenset[str] = frozenset()
    """The GPUs that the driver has failed to start since they last answered."""


class CheckpointFile:
    def __init__(self, state: StateFolder, name: str = "agent.json") -> None:
        self.state = state
        self.saved = AgentCheckpoint(VERSION)
        self.loss: str | None = None
        """Why the state of an earlier agent may be missing."""
        self.trouble: str | None = None
        """Why the last write failed."""
        self._name = name

    def load(self) -> AgentCheckpoint:
        """Load the file. An unreadable one is copied to `*.unread` before it is overwritten."""
        stored, self.loss = self.state.load(self._name, AgentCheckpoint, VERSION)
        self.saved = stored or self.saved
        try:
            self.state.open_nvml_lock().close()
            self.state.check_writable()
        except PlatformError as error:
            self.trouble = str(error)
            # An earlier agent could not have written a file either.
            self.loss = self.loss or (self.trouble if stored is None else None)
        return self.saved

    def needs(self, checkpoint: AgentCheckpoint) -> bool:
        is_there = self.state.changed_at(self._name) > 0
        return checkpoint != self.saved or self.trouble is not None or not is_there

    def save(self, checkpoint: AgentCheckpoint) -> None:
        try:
            self.state.write(self._name, msgspec.json.encode(checkpoint))
            self.saved, self.trouble = checkpoint, None
        except PlatformError as error:
            self.trouble = str(error)
