"""Turns a batch of events into one notification."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from gpuvigil.core.health.fault_names import status_command
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.ledger import Outcome
from gpuvigil.core.model.remediation import Step
from gpuvigil.core.monitoring.remedies import step_lines
from gpuvigil.core.text import clipped, counted
from gpuvigil.formats.slurm.host_list import folded
from gpuvigil.formats.text import printable

_LISTED_ONE_BY_ONE = 3
_KINDS = {code.value: code.kind for code in Code}
_ACTION_LEVELS: dict[str, int] = {Step.NEEDS_PERSON: 0, Outcome.FAILED: 1}
_LEVELS = ("failure", "warning", "info", "success")
# Some chats notify everyone for a plain @channel. An address such as user@cluster must stay.
_MENTION = re.compile(r"(?<!\w)@(?=[\w&!])|@(?=(?:everyone|here|channel|all)\b)")


class Notification(Struct, frozen=True):
    title: str
    body: str
    level: str


def is_worth_sending(event: Event) -> bool:
    """Return False for what the watch would do if it were allowed to, and for a step's news."""
    if event.event is EventType.WAITING:
        return False
    return event.event is not EventType.PROPOSED or event.reason is not None


def notification(
    events: Sequence[Event],
    dropped: int,
    host_of: Callable[[str], str],
    flags: Sequence[str],
    longest: int,
) -> Notification:
    """`flags` are those of `gpuvigil status`. The body has at most `longest` characters."""
    events = _without_repeats(events)
    groups = defaultdict[tuple[str, str], list[Event]](list)
    for event in events:
        groups[event.code, event.action or event.reason or event.event].append(event)

    def name(event: Event) -> str:
        host = event.node and host_of(event.node)
        return f"{host} ({event.node})" if host else event.node or "the fleet"

    # One node's events are in the order of time, so that the last line is its current state.
    nodes = list(dict.fromkeys(event.node for event in events if event.node))
    worst = min(events, key=_rank)
    ordered = sorted(groups.values(), key=lambda group: _rank(group[0]))
    lines = []
    for group in [[it] for it in events] if len(nodes) <= 1 else ordered:
        if len(group) > _LISTED_ONE_BY_ONE:
            names = {event.node or "the fleet": None for event in group}
            lines.append(f"{_what(group[0])} on {counted(len(names), 'node')}: {folded(names)}")
            lines.append(f"  For example, {name(group[0])}: {_detail(group[0])}")
        else:
            lines += [f"{name(it)}: {_what(it)}: {_detail(it)}" for it in group]
    if worst.remedy:
        lead, *steps = step_lines(worst.remedy)
        lines += [f"To fix {worst.code} on {name(worst)}: {lead}", *steps]

    command = status_command(nodes[0] if len(nodes) == 1 else None, flags)
    footer = [f"{counted(dropped, 'older event')} could not be sent."] * bool(dropped)
    footer.append(f"For the current state, run `{command}`")
    more = f" and {counted(len(nodes) - 1, 'other node')}" if len(nodes) > 1 else ""
    title = f"gpuvigil: {_what(worst)} on {name(worst)}{more}"
    body = _fitted([*map(_as_text, lines)], [*map(_as_text, footer)], longest)
    return Notification(clipped(_as_text(title), 150), body, _LEVELS[_rank(worst)[0]])


def _without_repeats(events: Sequence[Event]) -> list[Event]:
    """Keep only the last of equal events, and drop the end of a finding that has come back."""
    kept, raised = [], set[tuple[str | None, str]]()
    for event in dict.fromkeys(reversed(events)):
        if event.event is EventType.RAISED:
            raised.add((event.node, event.code))
        if event.event is not EventType.CLEARED or (event.node, event.code) not in raised:
            kept.append(event)
    return kept[::-1]


def _detail(event: Event) -> str:
    return event.detail.removeprefix("ended: ")


def _what(event: Event) -> str:
    if event.event is EventType.ACTED:
        return f"{event.action} for {event.code}"
    if event.event is EventType.AFFECTED:
        return f"workloads affected by {event.code}"
    if event.reason:
        return f"no action for {event.code} ({event.reason})"
    return f"{event.code} ended" if event.event is EventType.CLEARED else event.code


def _rank(event: Event) -> tuple[int, bool]:
    """Return the index of its level, and whether it is about anything but a GPU."""
    kind = _KINDS.get(event.code)
    if event.event is EventType.RAISED:
        level = 0 if kind in (Kind.GPU, Kind.MONITORING) else 1
    elif event.event is EventType.ACTED:
        level = _ACTION_LEVELS.get(event.action or "", 2)
    else:
        level = 3 if event.event is EventType.CLEARED else 1
    return level, kind is not Kind.GPU


def _as_text(line: str) -> str:
    return _MENTION.sub("@\u200b", printable(line))


def _fitted(lines: list[str], footer: list[str], longest: int) -> str:
    """Join the lines. Those at the end are dropped to make room for the footer."""
    room, kept = longest - len("\n".join(footer)) - len("\n...\n"), list[str]()
    for line in lines:
        if len(line) >= room:
            kept.append("..." if kept else clipped(line, max(room, 4)))
            break
        kept.append(line)
        room -= len(line) + 1
    return "\n".join((*kept, *footer))[:longest]
