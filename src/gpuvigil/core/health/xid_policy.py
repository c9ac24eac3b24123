"""Decides which XIDs take a GPU out of service. The agent and `gpuvigil xid` share it."""

import re
from collections.abc import Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct

from gpuvigil.core.health.recovery import RECOVERY_CHANGED
from gpuvigil.core.model.agent_report import RESET_OR_REBOOT
from gpuvigil.core.model.log_record import Record, Topic

APPLICATION_FAULTS = frozenset({13, 31, 43, 45, 68, 109})
"""The only XIDs that NVIDIA's DRA driver and device plugin ignore."""
_NVLINK_FAULTS = range(144, 151)
CONTAINED_ERROR, _NETIR_FAULT = 94, 149
# NVIDIA's catalogue says to ignore these two causes of a link that went down, though the line
# says Fatal. It asks for a reset after each other one.
_HARMLESS_SUBCODES = (0x26, 0x28)
_LINK_DOWN = re.compile(r".*\bNETIR_LINK_\w++.*\(0x([0-9a-fA-F]{8})\b")
_RESET_ASKED = re.compile(r"((?:D-)?RST): (Yes|No)\b")
_SXID_FATAL = ("Fatal", "Severity 1")
# A process name comes earlier in the line and can be any text, so use the last match.
_SEVERITY_WORD = re.compile(r".*\b(Fatal|Nonfatal)\b", re.IGNORECASE)
_RECOVERY_CHANGE = re.compile(r".*\bfrom 0x([0-9a-f]+) \(.*\) to 0x([0-9a-f]+) \(", re.IGNORECASE)


class Action(StrEnum):
    """What NVIDIA's catalogue says to do."""

    IGNORE = "ignore"
    RESTART_APP = "restart-app"
    RESET = "reset"
    REBOOT = "reboot"
    INVESTIGATE = "investigate"
    SUPPORT = "support"
    NONE = "none"
    UNLISTED = "unlisted"


class Entry(Struct, frozen=True):
    name: str
    action: Action


class Severity(Enum):
    HARMLESS = auto()
    NOTE = auto()
    UNSURE = auto()
    """Fatal, unless the driver says that no recovery is needed."""
    FATAL = auto()


_UNKNOWN = Entry("unknown", Action.UNLISTED)
_BY_ACTION = {
    Action.IGNORE: Severity.HARMLESS,
    Action.RESTART_APP: Severity.HARMLESS,
    Action.NONE: Severity.NOTE,
    Action.UNLISTED: Severity.UNSURE,
}


class XidPolicy(Struct, frozen=True):
    catalogue: Mapping[int, Entry]
    fatal: frozenset[int] = frozenset()
    harmless: frozenset[int] = frozenset()
    strict: bool = False

    def entry(self, code: int) -> Entry:
        return self.catalogue.get(code, _UNKNOWN)

    def judge(self, code: int, text: str = "") -> Severity:
        """Return an XID's severity. `text` is the rest of the log line; an NVML event has none."""
        change = recovery_change(code, text)
        asks = (change and change[1] in RESET_OR_REBOOT) or asks_for_reset(code, text)
        if code in self.fatal or asks:
            return Severity.FATAL
        if code in self.harmless or code in APPLICATION_FAULTS:
            return Severity.HARMLESS
        if code == RECOVERY_CHANGED:
            return Severity.NOTE if change else Severity.UNSURE
        if self.strict:
            return Severity.FATAL
        if code in _NVLINK_FAULTS:
            if not (word := _SEVERITY_WORD.match(text)):
                return Severity.UNSURE
            is_fatal = word[1].lower() == "fatal" and not has_harmless_subcode(code, text)
            return Severity.FATAL if is_fatal else Severity.HARMLESS
        return _BY_ACTION.get(self.entry(code).action, Severity.FATAL)

    def judge_record(self, record: Record) -> Severity:
        """Return a record's severity. A failed start is a note: the caller sees if it repeats."""
        if record.topic is Topic.XID:
            return self.judge(record.code, record.text)
        if record.topic is Topic.SXID:
            return Severity.FATAL if record.text.startswith(_SXID_FATAL) else Severity.NOTE
        is_fatal = record.topic in (Topic.OFF_THE_BUS, Topic.PCIE_FATAL, Topic.UVM_FATAL)
        return Severity.FATAL if is_fatal else Severity.NOTE

    def needs_its_text(self, code: int) -> bool:
        depends = code == RECOVERY_CHANGED or code in _NVLINK_FAULTS
        return depends and self.judge(code) is Severity.UNSURE


def asks_for_reset(code: int, text: str) -> bool:
    """Return whether an XID 94 asks for a reset, as with "RST: No, D-RST: Yes"."""
    return code == CONTAINED_ERROR and "Yes" in dict(_RESET_ASKED.findall(text)).values()


def has_harmless_subcode(code: int, text: str) -> bool:
    """Return whether an XID 149 is harmless. Its subcode is bits 25 to 20 of the first word."""
    found = _LINK_DOWN.match(text) if code == _NETIR_FAULT else None
    return bool(found and int(found[1], 16) >> 20 & 0x3F in _HARMLESS_SUBCODES)


def recovery_change(code: int, text: str) -> tuple[int, int] | None:
    """Return the recovery action before and after an XID 154, if the line has them."""
    change = _RECOVERY_CHANGE.match(text) if code == RECOVERY_CHANGED else None
    return (int(change[1], 16), int(change[2], 16)) if change else None
