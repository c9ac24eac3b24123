"""What a watch knows of a quarantined node, as far as its remediation depends on it."""

import re

from msgspec import Struct

from gpuvigil.core.health.fault_tracking import TrackedFault
from gpuvigil.core.health.fixes import is_harmless_by, reset_can_help
from gpuvigil.core.health.recovery import priority
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import AgentReport, DriverState, Fault
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.remediation import Wait
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.core.monitoring.node_state import NodeState

_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane=", "node-role.kubernetes.io/master=")
# It becomes a word of the site's command, which ssh passes to a shell.
_UUID = re.compile(r"GPU-[0-9a-f-]{1,40}")
NO_AGENT = Wait("agent", "there is no trusted report of its agent, with its boot ID")


class NodeObservation(Struct, frozen=True):
    boot: str = ""
    """Empty without a trusted report."""
    faults: tuple[Fault, ...] = ()
    """Those in quarantine that show no sign of recovery, the most severe first."""
    is_recovered: bool = False
    """Each fault has its recovery evidence, and each GPU is healthy."""
    can_be_reset: bool = False
    incurable: str = ""
    """Why a reboot would not help."""
    forbidden: str = ""
    """Why this node is never remediated from here."""
    blocker: Wait | None = None
    """Why nothing may be done now."""


def observe(state: NodeState, xids: XidPolicy, own_boot: str) -> NodeObservation:
    """`own_boot` is this process's boot ID, if nothing would start it again after a reboot."""
    received, node_faults = state.scrapes.received, state.node_faults
    report = received.report if received and received.trusted and received.report.boot else None
    tracked = [it for it in node_faults.tracked_faults.values() if not it.acknowledged]
    held = (it for it in tracked if node_faults.holds(it.fault.device_key))
    standing = [
        it.fault for it in held if _stands(it, state) and not is_harmless_by(xids, it.fault)
    ]
    standing.sort(key=priority, reverse=True)
    recurring = any(node_faults.is_recurring(it) for it in standing)
    return NodeObservation(
        report.boot if report else "",
        tuple(standing),
        bool(report and _is_whole(report)) and all(it.healthy_since is not None for it in tracked),
        bool(standing)
        and all(reset_can_help(it, xids) and _UUID.fullmatch(it.gpu) for it in standing),
        "it is the GPU's third fault in a week" if recurring else _incurable(standing),
        _forbidden(state, report, own_boot),
        _blocker(state, report),
    )


def _stands(tracked: TrackedFault, state: NodeState) -> bool:
    fault = tracked.fault
    if fault.check:
        # Without readings, such a fault only looks as if it stood.
        failed = (it.check for it in state.checks.judgement.found if it.severity is Severity.FAILED)
        return tracked.trusted and fault.check in failed
    return tracked.trusted and tracked.checked and not fault.recovery_evidence


def _is_whole(report: AgentReport) -> bool:
    has_all = len(report.gpus) >= (report.expected or 1)
    return has_all and all(it.is_healthy for it in report.gpus)


def _incurable(faults: list[Fault]) -> str:
    if any(it.code is Code.MEMORY_FAILED for it in faults):
        return "a GPU's memory has failed, and a reboot cannot clear that"
    return "the fault has outlasted a reboot" if any(it.after_reboot for it in faults) else ""


def _forbidden(state: NodeState, report: AgentReport | None, own_boot: str) -> str:
    if any(it.startswith(_CONTROL_PLANE) for it in state.node.labels):
        return "it is a control plane node"
    if report and report.boot == own_boot:
        return "this process runs on that node, and nothing would start it again after a reboot"
    return ""


def _blocker(state: NodeState, report: AgentReport | None) -> Wait | None:
    refusal = state.node.restart_targets.blocker
    if refusal and refusal.why is SkipReason.PAUSED:
        return Wait("maintenance", refusal.detail)
    if report and report.driver.state is DriverState.PAUSED:
        return Wait("maintenance", "its agent is paused")
    return None if report else NO_AGENT
