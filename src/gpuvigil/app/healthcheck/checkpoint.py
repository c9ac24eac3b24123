"""What one health check leaves for the next. It is a stored format."""

import logging

import msgspec
from msgspec import Struct

from gpuvigil.core.health.fault_tracking import Case, Doubt
from gpuvigil.core.health.gpu_count import Counts
from gpuvigil.node.one_shot import Straggler
from gpuvigil.node.state import StateFolder

log = logging.getLogger(__name__)

VERSION = 1
_NAME = "healthcheck.json"


class Memory(Struct, frozen=True):
    version: int = VERSION
    cases: dict[str, Case] = {}
    straggler: Straggler | None = None
    doubts: dict[str, Doubt] = {}
    release: float | None = None
    counts: Counts = Counts()


def recall(state: StateFolder) -> Memory:
    """The faults themselves are kept elsewhere, so its loss only starts a hold anew."""
    data = state.read(_NAME)
    try:
        memory = msgspec.json.decode(data, type=Memory) if data else Memory()
    except (msgspec.DecodeError, UnicodeError):
        memory = Memory(version=0)
    if memory.version == VERSION:
        return memory
    log.warning("%s is damaged or of another release, and is made anew", state.folder / _NAME)
    return Memory()


def keep(state: StateFolder, memory: Memory) -> None:
    state.write(_NAME, msgspec.json.encode(memory))
