"""Decides what fixes a GPU fault. Findings and `gpuvigil xid` share this advice."""

from enum import StrEnum

from gpuvigil.core.health.recovery import OFF_THE_BUS, RECOVERY_CHANGED
from gpuvigil.core.health.xid_policy import CONTAINED_ERROR, Action, XidPolicy
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code


class Fix(StrEnum):
    RESET = "reset the GPU, or reboot the node"
    REBOOT = "reboot the node"


_IF_IT_REPEATS = {
    Action.INVESTIGATE: "follow NVIDIA's Xid catalogue for this code",
    Action.SUPPORT: "ask NVIDIA's support",
}


def fix_for_xid(xid: int | None, policy: XidPolicy) -> tuple[Fix, str]:
    """Return the fix for a fatal XID, and the whole advice in words."""
    action = policy.entry(xid).action if xid is not None else Action.RESET
    fix = Fix.REBOOT if xid == OFF_THE_BUS or action is Action.REBOOT else Fix.RESET
    later = _IF_IT_REPEATS.get(action)
    if xid == OFF_THE_BUS:
        later = "have the GPU's slot and power cables checked"
    return fix, f"{fix}; if it happens again, {later}" if later else fix.value


def needs_reboot(fault: Fault) -> bool:
    """Whether a reset cannot be enough, whatever the XID."""
    is_asked = fault.detail.startswith("the driver asks for a reboot")
    return is_asked or not fault.device_key or fault.code is not Code.XID


def reset_can_help(fault: Fault, policy: XidPolicy) -> bool:
    xids = (fault.xid, *(it.xid for it in fault.other_xids))
    return not needs_reboot(fault) and all(fix_for_xid(it, policy)[0] is Fix.RESET for it in xids)


def is_harmless_by(policy: XidPolicy, fault: Fault) -> bool:
    """Return whether the policy lists every XID of this fault as harmless.

    A request for a reset wins over the policy, and the lines of XIDs 94 and 154 can be one.
    """
    xids = {fault.xid, *(it.xid for it in fault.other_xids)}
    may_ask_for_reset = fault.reset_asked or xids & {CONTAINED_ERROR, RECOVERY_CHANGED}
    return fault.code is Code.XID and xids <= policy.harmless and not may_ask_for_reset
