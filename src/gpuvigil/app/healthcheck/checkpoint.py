"""Stores what one health check leaves for the next, in `healthcheck.json`. A stored format."""

import logging

import msgspec
from msgspec import Struct

from gpuvigil.core.health.fault_tracking import TrackedFault, TrackedUnknown
from gpuvigil.core.health.gpu_count import GpuCounts
from gpuvigil.node.one_shot import StuckWorker
from gpuvigil.node.state import StateFolder

log = logging.getLogger(__name__)

VERSION = 1
_NAME = "healthcheck.json"


class HealthcheckCheckpoint(
    Struct,
    frozen=True,
    rename={"tracked_faults": "cases", "stuck_worker": "straggler", "tracked_unknowns": "doubts"},
):
    version: int = VERSION
    tracked_faults: dict[str, TrackedFault] = {}
    stuck_worker: StuckWorker | None = None
    tracked_unknowns: dict[str, TrackedUnknown] = {}
    release: float | None = None
    counts: GpuCounts = GpuCounts()
    results: dict[str, float] = {}
    """When each result of a check was first seen, so that a `release` accepts no later one."""


def load(state: StateFolder) -> HealthcheckCheckpoint:
    """Load the file. The faults are stored elsewhere, so losing it only restarts a hold."""
    data = state.read(_NAME)
    try:
        checkpoint = (
            msgspec.json.decode(data, type=HealthcheckCheckpoint)
            if data
            else HealthcheckCheckpoint()
        )
    except (msgspec.DecodeError, UnicodeError):
        checkpoint = HealthcheckCheckpoint(version=0)
    if checkpoint.version == VERSION:
        return checkpoint
    log.warning(
        "%s is damaged or from another release, so a new one is written", state.folder / _NAME
    )
    return HealthcheckCheckpoint()


def save(state: StateFolder, checkpoint: HealthcheckCheckpoint) -> None:
    state.write(_NAME, msgspec.json.encode(checkpoint))
