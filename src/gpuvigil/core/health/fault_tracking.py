"""Follows each fault on one node, from its first report until the GPU has recovered."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.health.fault_names import with_names
from gpuvigil.core.health.recovery import HardwareState, is_healthy, priority, recovery_evidence_for
from gpuvigil.core.model.agent_report import Fault, ReceivedReport, Unknown
from gpuvigil.core.model.inventory import Node

FROM_A_PAGE = "page/"


class TrackedFault(
    Struct,
    frozen=True,
    rename={
        "received_at": "heard_at",
        "healthy_since": "sound_since",
        "healthy_until": "sound_until",
        "acknowledged": "waived",
        "checked": "looked_at",
    },
):
    fault: Fault
    trusted: bool
    received_at: float
    healthy_since: float | None = None
    """Since when the GPU has been healthy, after recovery evidence was seen."""
    healthy_until: float = 0.0
    """When the GPU was last seen healthy. It does not change while the agent is unreachable."""
    acknowledged: bool = False
    recalled: bool = False
    """The fault is known only from the ledger."""
    checked: bool = True
    """False for a fault from the ledger until its node is checked again."""

    @property
    def may_be_recovered(self) -> bool:
        """Whether the fault may have ended. A ledger restored from a backup can have old faults."""
        is_old = self.recalled and (not self.checked or bool(self.fault.recovery_evidence))
        return is_old or self.healthy_since is not None

    def hold_has_passed(self, hold: float) -> bool:
        return self.healthy_since is not None and self.healthy_until - self.healthy_since >= hold


TrackedFaults = Mapping[str, TrackedFault]
"""The faults of one node, by device key."""


class TrackedUnknown(
    Struct, frozen=True, rename={"received_at": "heard_at", "acknowledged": "waived"}
):
    """A reason why the agent may have missed a fault. `release` acknowledges one with an id."""

    unknown: Unknown
    received_at: float
    acknowledged: bool = False


class FaultObservation(Struct, frozen=True):
    """The faults that an agent or a metrics page reports for a node now."""

    faults: tuple[Fault, ...]
    hardware: HardwareState
    trusted: bool
    by_agent: bool = True

    def can_update(self, tracked: TrackedFault) -> bool:
        knows = (
            self.by_agent or bool(tracked.fault.check) or tracked.fault.id.startswith(FROM_A_PAGE)
        )
        return knows and (self.trusted or not tracked.trusted)


def observation_of(
    received: ReceivedReport, node: Node, reset: Collection[str] = ()
) -> FaultObservation:
    """`reset` has the ids of the faults whose GPU was reset."""
    report = received.report
    hardware = HardwareState(report.gpus, report.boot, report.driver.load)
    named = (with_names(fault, report, node) for fault in report.faults)
    faults = tuple(
        replace(it, recovery_evidence=it.recovery_evidence or "the GPU was reset", recovered=True)
        if it.id in reset and is_healthy(it, hardware)
        else it
        for it in named
    )
    return FaultObservation(faults, hardware, received.trusted)


def with_observation(
    tracked_faults: TrackedFaults,
    observation: FaultObservation,
    closed: Collection[str],
    now: float,
) -> TrackedFaults:
    """Apply an observation. A fault that is missing from it stays: the agent may have restarted."""
    standing = {
        it.device_key: it for it in observation.faults if not it.recovered and it.id not in closed
    }
    result = {}
    for device_key in {**tracked_faults, **standing}:
        tracked, fault = tracked_faults.get(device_key), standing.get(device_key)
        if tracked and not observation.can_update(tracked):
            result[device_key] = replace(tracked, healthy_since=None)
        elif fault:
            result[device_key] = _with_fault(tracked, fault, observation, now)
        elif tracked and not tracked.acknowledged:
            result[device_key] = _with_recovery(tracked, observation, now)
    return {device_key: replace(tracked, checked=True) for device_key, tracked in result.items()}


def with_ledger(
    tracked_faults: TrackedFaults, held: Iterable[Fault], closed: Collection[str], now: float
) -> TrackedFaults:
    remembered = {
        it.device_key: TrackedFault(it, True, now, recalled=True, checked=False) for it in held
    }

    def is_replaced(tracked: TrackedFault, other: TrackedFault | None) -> bool:
        is_other = other is not None and other.fault.id != tracked.fault.id
        return bool(other and not tracked.trusted) or (tracked.recalled and is_other)

    still_open = {
        device_key: tracked
        for device_key, tracked in tracked_faults.items()
        if tracked.fault.id not in closed and not is_replaced(tracked, remembered.get(device_key))
    }
    return remembered | still_open


def _with_fault(
    tracked: TrackedFault | None, fault: Fault, observation: FaultObservation, now: float
) -> TrackedFault:
    if tracked and tracked.fault.id == fault.id:
        index = tracked.fault.index if fault.index is None else fault.index
        # A page has no timestamps, so keep the time when the fault was first seen.
        return replace(
            tracked,
            fault=replace(fault, time=tracked.fault.time, index=index),
            trusted=observation.trusted,
            healthy_since=None,
            healthy_until=0.0,
            recalled=False,
        )
    if (
        tracked
        and tracked.trusted
        and not tracked.acknowledged
        and priority(tracked.fault) > priority(fault)
    ):
        worse = _with_recovery(tracked, observation, now)
        if not worse.fault.recovery_evidence:
            return worse
    return TrackedFault(fault, observation.trusted, now)


def _with_recovery(
    tracked: TrackedFault, observation: FaultObservation, now: float
) -> TrackedFault:
    told = next((it for it in observation.faults if it.id == tracked.fault.id), tracked.fault)
    evidence = recovery_evidence_for(told, observation.hardware)
    if not told.check:
        evidence = evidence or tracked.fault.recovery_evidence
    since = now if tracked.healthy_since is None else tracked.healthy_since
    is_recovered = evidence and is_healthy(tracked.fault, observation.hardware)
    return replace(
        tracked,
        fault=replace(tracked.fault, recovery_evidence=evidence),
        healthy_since=since if is_recovered else None,
        healthy_until=now if is_recovered else tracked.healthy_until,
    )
