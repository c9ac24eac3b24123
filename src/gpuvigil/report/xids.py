"""Formats the GPU failures in a log for `gpuvigil xid`, as a table or as JSON."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from gpuvigil.core.health.fixes import fix_for_xid
from gpuvigil.core.health.recovery import OFF_THE_BUS, RECOVERY_CHANGED
from gpuvigil.core.health.xid_policy import (
    Action,
    Severity,
    XidPolicy,
    asks_for_reset,
    has_harmless_subcode,
    recovery_change,
)
from gpuvigil.core.model.agent_report import RECOVERY_ACTIONS
from gpuvigil.core.model.log_record import Record, Topic

_ADVICE = {
    Action.IGNORE: "nothing",
    Action.RESTART_APP: "restart the application",
    Action.RESET: "reset the GPU",
    Action.REBOOT: "reboot the node",
    Action.NONE: "NVIDIA gives no action for it",
}
_REBOOT = _ADVICE[Action.REBOOT]
# Each has its kind, its name, the advice if it is fatal, and the advice if it is not.
_NOT_XIDS = {
    Topic.SXID: (
        "sxid",
        "NVSwitch fault",
        f"{_REBOOT}, and read Fabric Manager's log",
        "nothing; if it happens often, read Fabric Manager's log",
    ),
    Topic.INIT_FAILED: (
        "init-failed",
        "the driver failed to start the GPU (RmInitAdapter failed)",
        f"{_REBOOT}; if it fails again, have the GPU checked",
        "see whether `nvidia-smi -L` lists the GPU; it is fatal if it repeats",
    ),
    Topic.PCIE_FATAL: (
        "pcie-fatal",
        "fatal PCIe error (AER) on the GPU",
        f"{_REBOOT}; if it comes again, have the GPU's seating and riser checked",
        "",
    ),
    Topic.UVM_FATAL: ("uvm-fatal", "fatal UVM error: no GPU of the node can work", _REBOOT, ""),
    Topic.NVLINK_FAILED: (
        "nvlink-failed",
        "an NVLink operation failed",
        "",
        "check the links with `nvidia-smi nvlink --status`; jobs can keep running",
    ),
}
_MOST_ROWS = 10_000

Doubt = Callable[[], str | None]
"""After the log is read, returns why it may have more failures than were found."""


class Event(Struct, frozen=True):
    kind: str
    code: int | None
    pci: str | None
    name: str
    fatal: bool
    action: str


def explained(records: Iterable[Record], policy: XidPolicy) -> Iterator[Event]:
    failed_starts = set[tuple[str, str]]()
    for record in records:
        if record.topic is Topic.LOADED:
            failed_starts = {it for it in failed_starts if it[0] != record.host}
        elif record.topic in (Topic.XID, Topic.OFF_THE_BUS):
            yield _xid_event(record, policy)
        elif record.topic in _NOT_XIDS:
            fatal = policy.judge_record(record) is Severity.FATAL
            if record.topic is Topic.INIT_FAILED:
                fatal = (record.host, record.pci) in failed_starts
                failed_starts.add((record.host, record.pci))
            kind, name, if_fatal, if_not = _NOT_XIDS[record.topic]
            advice = if_fatal if fatal else if_not
            yield Event(kind, record.code or None, record.pci or None, name, fatal, advice)


def as_json(events: Iterable[Event], doubt: Doubt) -> Iterator[str]:
    yield '{"schema": 1, "events": ['
    for position, it in enumerate(events):
        event = {
            "sxid" if it.kind == "sxid" else "xid": it.code,
            "pci": it.pci,
            "fatal": it.fatal,
            "action": it.action,
            "name": it.name,
            "kind": it.kind,
        }
        yield f"{',' if position else ''}\n  {json.dumps(event)}"
    yield f'\n], "unknown": {json.dumps(doubt())}}}\n'


def as_table(events: Iterable[Event], doubt: Doubt) -> Iterator[str]:
    counts, uncounted = Counter[Event](), 0
    for event in events:
        if event in counts or len(counts) < _MOST_ROWS:
            counts[event] += 1
        else:
            uncounted += 1
    for event in sorted(counts, key=lambda it: not it.fatal):
        what = event.kind if event.code is None else f"{event.kind.upper()} {event.code}"
        where = f" at {event.pci}" if event.pci else ""
        times = f", {counts[event]:,} times" if counts[event] > 1 else ""
        verdict = "FATAL    " if event.fatal else "not fatal"
        yield f"{verdict}  {what}{where}{times}: {event.name}\n"
        yield f"{'':11}what to do: {event.action}\n"
    if uncounted:
        yield f"... and {uncounted:,} more: `--format json` lists them all.\n"
    if why := doubt():
        yield f"UNKNOWN    {why}\n"
    elif not counts:
        yield "No XID in this log.\n"


def _xid_event(record: Record, policy: XidPolicy) -> Event:
    code = record.code if record.topic is Topic.XID else OFF_THE_BUS
    severity = policy.judge(code, record.text)
    fatal = severity in (Severity.FATAL, Severity.UNSURE)
    advice = _advice(code, record.text, severity, policy)
    name = policy.entry(code).name
    if record.topic is Topic.OFF_THE_BUS and record.text:
        name = f"GPU is lost: {name}"
    return Event("xid", code, record.pci or None, name, fatal, advice)


def _advice(code: int, text: str, severity: Severity, policy: XidPolicy) -> str:
    action = policy.entry(code).action
    if change := recovery_change(code, text):
        return f"the driver now asks for {RECOVERY_ACTIONS.get(change[1], f'action {change[1]}')}"
    if asks_for_reset(code, text):
        return "let the GPU's jobs end, then reset it: the line asks for that"
    if policy.needs_its_text(code) and severity is Severity.UNSURE:
        telling = "the recovery action" if code == RECOVERY_CHANGED else "Fatal or Nonfatal"
        return f"that depends on its line in the kernel log, which says {telling}"
    if severity is Severity.UNSURE:
        return "it counts as fatal unless `nvidia-smi -q` shows no GPU Recovery Action"
    is_mild = action in (Action.IGNORE, Action.RESTART_APP, Action.NONE)
    if severity is Severity.FATAL:
        advice = fix_for_xid(code, policy)[1]
        by_choice = is_mild or action is Action.UNLISTED
        return f"{advice} (your policy makes this XID fatal)" if by_choice else advice
    if has_harmless_subcode(code, text):
        return "nothing: NVIDIA's catalogue says to ignore this subcode"
    if action in (Action.RESET, Action.REBOOT):
        asked = f"NVIDIA's catalogue asks for a {action}, so {_ADVICE[action]} if it comes again"
        return f"restart the application, if it has failed; {asked}"
    return _ADVICE[action] if is_mild else "restart the application, if it has failed"
