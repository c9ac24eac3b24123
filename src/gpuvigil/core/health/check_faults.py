"""Turns `failed` checks into faults, which the quarantine treats like any other."""

from collections.abc import Collection

from msgspec.structs import replace

from gpuvigil.core.checks.gpu import memory_failed
from gpuvigil.core.checks.judgement import CheckFinding, Judgement
from gpuvigil.core.health.fault_tracking import (
    FROM_A_PAGE,
    FaultObservation,
    TrackedFault,
    TrackedFaults,
)
from gpuvigil.core.health.recovery import priority
from gpuvigil.core.model.agent_report import LONGEST_DETAIL, Fault
from gpuvigil.core.model.check_report import result_id_of
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.gpu_name import GpuName
from gpuvigil.core.text import clipped


def counts_as_fault(fault: Fault, judgement: Judgement) -> bool:
    """Return False if the policy has lowered the check behind this fault, or it was accepted."""
    if fault.code is Code.MEMORY_FAILED:
        return memory_failed.CHECK.name not in judgement.not_failed
    is_ended = fault.check in judgement.not_failed or result_id_of(fault.id) in judgement.accepted
    return not (fault.check and is_ended)


def with_checks(
    observation: FaultObservation,
    judgement: Judgement,
    tracked_faults: TrackedFaults,
    closed: Collection[str],
    now: float,
) -> FaultObservation:
    """Add a fault for each GPU that fails a check, unless it has a more severe one."""
    faults = [it for it in observation.faults if counts_as_fault(it, judgement)]
    standing = {it.device_key: it for it in faults if not it.recovered and it.id not in closed}
    known = {result_id_of(it.fault.id): it for it in tracked_faults.values() if it.fault.check}
    failed = [it for it in judgement.found if it.may_quarantine]
    # A GPU that fails two checks keeps the fault that it has.
    failed.sort(key=lambda it: (it.code is Code.CHECK_FAILED, it.result.id not in known))
    for found in failed:
        fault = _fault_of(found, known.get(found.result.id), now)
        other = standing.get(fault.device_key)
        if fault.id not in closed and (not other or priority(fault) > priority(other)):
            standing[fault.device_key] = fault
            faults.append(fault)
    hardware = replace(observation.hardware, check_passes=judgement.clears)
    return replace(observation, faults=tuple(faults), hardware=hardware)


def _fault_of(found: CheckFinding, known: TrackedFault | None, now: float) -> Fault:
    if known:
        # Its evidence may have changed, but that is no reason to write the ledger again.
        return replace(known.fault, recovery_evidence="")
    name, is_generic = found.gpu_name or GpuName(), found.code is Code.CHECK_FAILED
    return Fault(
        f"{found.result.id}-{int(now * 1000):x}" if is_generic else FROM_A_PAGE + name.uuid,
        found.code,
        clipped(found.detail, LONGEST_DETAIL),
        now,
        name.uuid,
        name.pci,
        index=int(name.index) if name.index.isdecimal() else None,
        dra_device=name.dra_device,
        check=found.check if is_generic else "",
    )
