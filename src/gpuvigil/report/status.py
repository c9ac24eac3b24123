"""Formats the ledger for `gpuvigil status`, as text or JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.health.fault_findings import described, release_command
from gpuvigil.core.model.ledger import Attempt, Ledger, Quarantine
from gpuvigil.core.text import counted
from gpuvigil.formats.text import printable
from gpuvigil.storage.ledger_json import unpack_evidence

_TAIL = 12
_LEAST_SHIFT = 10.0


class Marks(Struct, frozen=True):
    """Descriptions of the marks, by node."""

    ours: Mapping[str, Sequence[str]] = {}
    left_alone: Mapping[str, str] = {}
    """Why no mark is changed, such as an administrator's own reason for a drain."""


def stamp(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def shifted(ledger: Ledger, shift: float) -> Ledger:
    """Convert the times that are shown from the ledger's clock to the reader's clock."""
    if abs(shift) < _LEAST_SHIFT:
        return ledger
    attempts = (
        replace(it, started=it.started + shift, ended=it.ended and it.ended + shift)
        for it in ledger.attempts
    )
    held = {name: replace(it, since=it.since + shift) for name, it in ledger.quarantines.items()}
    return replace(ledger, attempts=tuple(attempts), quarantines=held)


def status_table(
    ledger: Ledger, marks: Marks, switched_off: str | None, node: str | None, whole: bool
) -> str:
    return "".join(
        f"{printable(line)}\n" for line in _lines(ledger, marks, switched_off, node, whole)
    )


def status_json(ledger: Ledger, marks: Marks, switched_off: str | None, node: str | None) -> str:
    document = {
        "schema": 1,
        "switched_off": switched_off,
        "gpus": {name: it.gpus for name, it in ledger.counts.items() if node in (None, name)},
        "quarantines": [
            {
                "node": name,
                "since": stamp(held.since),
                "gpu": fault.gpu or None,
                "pci": fault.pci or None,
                "code": fault.code,
                "xid": fault.xid,
                "detail": fault.detail,
                "needs_release": held.is_recurring(fault),
            }
            for name, held in _quarantines(ledger, node)
            for fault in held.faults
        ],
        "marks": {name: list(it) for name, it in marks.ours.items() if node in (None, name)},
        "left_alone": {name: it for name, it in marks.left_alone.items() if node in (None, name)},
        "attempts": [
            {
                "node": attempt.node,
                "by": attempt.by,
                "code": attempt.code,
                "finding": attempt.finding,
                "started": stamp(attempt.started),
                "ended": None if attempt.ended is None else stamp(attempt.ended),
                "steps": [
                    {"component": unit.role, "name": unit.name, "done": done}
                    for unit, done in zip(attempt.steps, _done(attempt), strict=True)
                ],
                "outcome": attempt.outcome,
                "result": attempt.result or None,
                "evidence": unpack_evidence(attempt.evidence),
            }
            for attempt in _attempts(ledger, node)
        ],
    }
    return json.dumps(document, indent=2) + "\n"


def _quarantines(ledger: Ledger, node: str | None) -> list[tuple[str, Quarantine]]:
    return [(name, it) for name, it in sorted(ledger.quarantines.items()) if node in (None, name)]


def _held_lines(ledger: Ledger, marks: Marks, node: str | None) -> Iterator[str]:
    for name in sorted({*ledger.quarantines, *marks.ours, *marks.left_alone}):
        if node not in (None, name):
            continue
        held = ledger.quarantines.get(name)
        yield ""
        if not held and name not in marks.ours:
            yield f"{name}  left alone: {marks.left_alone[name]}"
            continue
        yield f"{stamp(held.since)}  {name}  quarantined" if held else f"{name}  marked"
        for fault in ledger.held(name):
            recurring = held and held.is_recurring(fault)
            yield f"  {fault.code}: {described(fault)}"
            way = "only by" if recurring else "on proof, or by"
            yield f"    given back {way} `{release_command(name, fault)}`"
        yield from (f"  mark: {mark}" for mark in marks.ours.get(name) or ["none seen"])
        if name in marks.left_alone:
            yield f"  left alone: {marks.left_alone[name]}"


def _attempts(ledger: Ledger, node: str | None) -> list[Attempt]:
    return [attempt for attempt in ledger.attempts if node in (None, attempt.node)]


def _done(attempt: Attempt) -> list[bool]:
    return [step < attempt.step + attempt.issued for step in range(len(attempt.steps))]


def _lines(
    ledger: Ledger, marks: Marks, switched_off: str | None, node: str | None, whole: bool
) -> Iterator[str]:
    attempts = _attempts(ledger, node)
    if switched_off:
        yield f"All repairs are off, and no mark is changed: {switched_off}."
    counts = [count.gpus for name, count in ledger.counts.items() if node in (None, name)]
    where = node or counted(len(counts), "node")
    tried = counted(len(attempts), "repair attempt")
    yield f"{counted(sum(counts), 'GPU')} remembered on {where}; {tried}."
    yield from _held_lines(ledger, marks, node)
    for attempt in attempts:
        outcome = attempt.outcome or "in progress"
        yield ""
        yield f"{stamp(attempt.started)}  {attempt.node}  {outcome}  (by {attempt.by})"
        yield f"  {attempt.code}: {attempt.finding}"
        for unit, done in zip(attempt.steps, _done(attempt), strict=True):
            yield f"  [{'x' if done else ' '}] restart the {unit.role} {unit.name}"
        if attempt.result:
            yield f"  {attempt.result}"
        if node:
            yield from _evidence(attempt, whole)
    if attempts and not node:
        yield ""
        yield "`gpuvigil status NODE` shows the saved evidence."


def _evidence(attempt: Attempt, whole: bool) -> Iterator[str]:
    texts = unpack_evidence(attempt.evidence)
    if not texts:
        yield "  Its evidence was deleted to make room for newer attempts."
    for title, text in texts.items():
        lines = text.splitlines() or ["(empty)"]
        shown = lines if whole else lines[-_TAIL:]
        part = f" (last {_TAIL} of {len(lines)} lines; see --full)" if shown != lines else ""
        yield f"  --- {title}{part}"
        yield from (f"  {line.expandtabs()}" for line in shown)
