"""Compares the number of a node's GPUs with its Gres in Slurm."""

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.agent_report import LONGEST_DETAIL, AgentReport, DriverState, Fault, Health
from gpuvigil.core.model.findings import Code
from gpuvigil.core.text import clipped, counted

MOST_IN_A_HOST = 16
"""A higher count probably means MIG devices that have no type in the Gres."""
NO_DRIVER, TOO_FEW = "no-driver-", "too-few-"
"""The ids of these faults start with these prefixes."""


class GpuCounts(Struct, frozen=True, omit_defaults=True):
    """The GPU counts that one health check stores for the next. This is a stored format."""

    slurms: int | None = None
    """Whole GPUs in the node's Gres. 0 if the Gres does not say, None until Slurm has answered."""
    most_seen: int = 0
    fault: Fault | None = None


class Shortage(Struct, frozen=True):
    detail: str
    is_proven: bool
    """If False, the GPUs may only be hidden from us, or Slurm may count GPU shares."""
    has_no_driver: bool = False


def gpus_present(report: AgentReport) -> int:
    return max(report.expected or 0, len(report.gpus))


def shortage_of(report: AgentReport, counts: GpuCounts, has_mig: bool) -> Shortage | None:
    driver, present = report.driver, gpus_present(report)
    due = 0 if has_mig or (counts.slurms or 0) > MOST_IN_A_HOST else counts.slurms or 0
    if present < due:
        detail = f"this node has {counted(present, 'GPU')}, but its Gres in Slurm has {due}"
        may_be_shares = not present or due % present == 0
        was_counted = present > 0 or report.expected is not None
        is_loss = was_counted and (counts.most_seen >= due or not may_be_shares)
        return Shortage(detail, is_loss)
    if driver.state is not DriverState.READY or not report.gpus:
        detail = driver.detail or "NVML has not answered in time"
        return Shortage(detail, False, driver.state is not DriverState.READY)
    failing = (it for it in report.gpus if it.health is not Health.RESPONDING)
    return next((Shortage(f"{it.name} is {it.health}", False) for it in failing), None)


def fault_of(
    shortage: Shortage | None, report: AgentReport, earlier: Fault | None, required: bool
) -> Fault | None:
    """Return the fault for a shortage of GPUs.

    With `required`, a GPU that cannot be seen is also a fault. The fault keeps its id while the
    shortage lasts, so that a `release` still applies to it.
    """
    standing = (
        earlier if earlier and not earlier.recovered and earlier.boot == report.boot else None
    )
    if not shortage or not (shortage.is_proven or required):
        if standing and not shortage:
            return replace(
                standing, recovery_evidence="every GPU that Slurm counts answers", recovered=True
            )
        return earlier if earlier and earlier.boot == report.boot else None
    detail = clipped(shortage.detail, LONGEST_DETAIL)
    if standing:
        return replace(standing, detail=detail)
    identity = f"{NO_DRIVER if shortage.has_no_driver else TOO_FEW}{int(report.time * 1000):x}"
    return Fault(identity, Code.GPU_LOST, detail, report.time, boot=report.boot)
