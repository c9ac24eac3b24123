"""Decides a node's `GPUHealthy` condition and its informational taints."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.agent_report import DriverState, Health, ReceivedReport
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.text import listed

HEALTHY_REASON, DEGRADED_REASON = "GpusWell", "HardwareDegraded"


class InfoTaint(Struct, frozen=True):
    """A harmless XID. Without `xid`, a GPU whose faults we cannot see."""

    gpu: str | None
    """None means all GPUs of the node."""
    xid: int | None = None
    instances: tuple[str, ...] | None = None


class NodeCondition(Struct, frozen=True):
    healthy: bool | None
    reason: str
    message: str
    """It contains no time or count, so it is written only when something changes."""
    info_taints: tuple[InfoTaint, ...] = ()


NodeConditions = Mapping[str, NodeCondition | None]
"""The condition of each watched node. None leaves the published condition unchanged."""


def condition_of(known: NodeState) -> NodeCondition | None:
    """Return the node's condition, or None until the node and its agent have been checked."""
    condition, degraded = _by_faults(known), known.judgement.degraded
    if not (condition and degraded):
        return condition
    named = listed(sorted({f"{it.check} on {it.part}" for it in degraded}), 8)
    reason = DEGRADED_REASON if condition.healthy else condition.reason
    return replace(condition, reason=reason, message=f"{condition.message}; degraded: {named}")


def _by_faults(known: NodeState) -> NodeCondition | None:
    scrapes = known.scrapes
    if not known.debounced or (known.node.agent and not scrapes.agent_answer):
        return None
    has_agent = known.node.agent or (scrapes.by_agent and known.node.source)
    received = (
        scrapes.received if has_agent and scrapes.received and scrapes.received.trusted else None
    )
    info_taints = _info_taints(received) if received else (InfoTaint(None),)
    tracked_faults = known.node_faults.tracked_faults.values()
    on_the_page = scrapes.agent_rows.faults if scrapes.agent_rows and not received else ()
    untrusted = {
        it.gpu or None for it in (*on_the_page, *(tracked.fault for tracked in tracked_faults))
    }
    untrusted -= {it.fault.gpu or None for it in tracked_faults if it.trusted}
    faults = [it for it in known.findings if it.kind is Kind.GPU and it.gpu not in untrusted]
    if faults:
        names = {it.fault.gpu: it.fault.gpu_name for it in tracked_faults}
        checks = {it.fault.gpu or None: it.fault.check for it in tracked_faults}
        told = (
            ((it.code is Code.CHECK_FAILED and checks.get(it.gpu)) or it.code, it.gpu)
            for it in faults
        )
        named = sorted({f"{what} on {names.get(gpu, gpu)}" if gpu else what for what, gpu in told})
        return NodeCondition(False, "GpuFaulty", listed(named, 8), info_taints)
    if not received:
        return NodeCondition(
            None, "NoAgent", "no trusted gpuvigil agent answers on this node", info_taints
        )
    report = received.report
    if any(known.node_faults.is_released(it) for it in report.faults if not it.recovered):
        return NodeCondition(
            False, "FaultReleased", "a GPU has a fault, but a person has released it", info_taints
        )
    if report.driver.state is not DriverState.READY:
        return NodeCondition(
            None, "DriverNotReady", f"the agent says: {report.driver.state}", info_taints
        )
    due = 0 if known.node.partly_hidden else known.node.expected or 0
    if len(report.gpus) < max(due, 1) or any(
        gpu.health is not Health.RESPONDING for gpu in report.gpus
    ):
        return NodeCondition(None, "GpuUnseen", "not every GPU answers the agent", info_taints)
    if causes := sorted({it.cause for it in known.node_faults.unknowns}):
        return NodeCondition(
            None,
            "FaultsUnknown",
            f"the agent may have missed a fault: {listed(causes)}",
            info_taints,
        )
    if not all(gpu.monitored for gpu in report.gpus):
        return NodeCondition(
            None, "FaultsUnknown", "the agent does not see every GPU's XIDs", info_taints
        )
    return NodeCondition(
        True, HEALTHY_REASON, "every GPU answers, and none has a fault", info_taints
    )


def _info_taints(received: ReceivedReport) -> tuple[InfoTaint, ...]:
    harmless = (
        InfoTaint(seen.gpu, seen.harmless_xid, seen.instances)
        for seen in received.report.gpu_events
        if seen.gpu and seen.harmless_xid is not None
    )
    unseen = (InfoTaint(gpu.uuid) for gpu in received.report.gpus if gpu.uuid and not gpu.monitored)
    return *harmless, *unseen
