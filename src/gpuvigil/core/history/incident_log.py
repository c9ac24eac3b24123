"""Opens, updates and ends incidents, and keeps their number within a limit."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuvigil.core.history.incident import FAULT, HARDWARE, Action, Incident
from gpuvigil.core.model.ledger import HOUR, Outcome

MOST_CLOSED = 10_000
# More than the limit are kept, so that not every new incident removes an old one.
_SPARE = 200
_FLAPS, _FLAP_WINDOW = 3, HOUR
_LATE_ACTION = 300.0
_MOST_ACTIONS, _MOST_LINES = 16, 8
_RECENT = 200
_REPAIRED = "repaired by a restart"

Ending = Callable[[Incident], str | None]
"""Says how an incident that is no longer found has ended. None if that cannot be told yet."""


class IncidentLog:
    def __init__(self, incidents: Iterable[Incident] = (), limit: int = MOST_CLOSED) -> None:
        self.incidents: dict[int, Incident] = {}
        """By number, in the order of their numbers."""
        self.open: dict[str, set[int]] = {}
        """The numbers of each node's open incidents."""
        self.unsaved: set[int] = set()
        """The numbers that were changed or removed."""
        self.removed_until = self.faults_removed_until = 0.0
        """The latest end of a removed incident, and of a removed fault."""
        self._of_node = defaultdict[str, dict[int, None]](dict)
        self._limit, self._last = limit, 0
        for incident in sorted(incidents, key=lambda it: it.number):
            self.put(incident)
        self.unsaved.clear()

    def open_on(self, node: str) -> list[Incident]:
        return [self.incidents[it] for it in sorted(self.open.get(node, ()))]

    def put(self, incident: Incident) -> None:
        number, node = incident.number, incident.node
        if self.incidents.get(number) == incident:
            return
        self.incidents[number], self._of_node[node][number] = incident, None
        self._last = max(self._last, number)
        self.unsaved.add(number)
        if incident.end is None:
            self.open.setdefault(node, set()).add(number)
        elif number in self.open.get(node, ()):
            self.open[node].discard(number)
            if not self.open[node]:
                del self.open[node]

    def note_found(self, found: Incident, now: float) -> None:
        """Open an incident for a problem, or update the one that it has."""
        known = next((it for it in self.open_on(found.node) if it.is_about_the_same(found)), None)
        if known and _is_a_new_fault(known, found):
            self.put(replace(known, end=max(known.start, found.start)))
            known = None
        if known := known or self._continued_by(found):
            self.put(_updated(known, found, now))
        else:
            self.put(replace(found, number=self._last + 1))

    def end_others(self, node: str, found: Sequence[Incident], ending: Ending, now: float) -> None:
        """End the node's incidents that are not among those found."""
        for it in self.open_on(node):
            # A GPU has one fault at a time, so a worse one hides the first.
            is_hidden = it.kind == FAULT and any(
                other.kind == FAULT and other.gpu.is_same(it.gpu) for other in found
            )
            if not (is_hidden or any(map(it.is_about_the_same, found))) and (how := ending(it)):
                how = _REPAIRED if _was_repaired(it) else how
                self.put(replace(it, end=max(now, it.start), ending=how))

    def note_action(self, node: str, action: Action) -> None:
        """Add one of our actions to the incidents that it is about."""
        is_repair = action.action.startswith("restart-") or action.action in tuple(Outcome)
        related = [
            it
            for it in self._recent(node)
            if (it.kind not in HARDWARE if is_repair else it.kind == FAULT)
            and (it.end is None or action.time - it.end < _LATE_ACTION)
        ]
        words = set(re.findall(r"[\w:-]*\w", action.detail))
        named = [it for it in related if words & {it.gpu.uuid, it.gpu.pci, it.gpu.dra_device}]
        related = related if action.action not in ("taint", "untaint") else named or related
        # The end of a repair concerns the finding that started it, although that has ended.
        restarted = [it for it in related if is_repair and _is_in_repair(it)]
        for it in restarted or [it for it in related if it.end is None] or related[:1]:
            actions = (*it.actions[: _MOST_ACTIONS - 1], action)
            it = replace(it, actions=actions)
            self.put(replace(it, ending=_REPAIRED) if it.end and _was_repaired(it) else it)

    def add_missing(self, incidents: Iterable[Incident]) -> None:
        """Add incidents from another log, unless this one has them."""
        for it in incidents:
            same = (known for known in self._recent(it.node) if known.is_about_the_same(it))
            overlaps = (
                known.start <= (it.end or known.start) and it.start <= (known.end or it.start)
                for known in same
            )
            if not any(overlaps):
                self.put(replace(it, number=self._last + 1))

    def trim(self) -> None:
        if len(self.incidents) > self._limit + _SPARE:
            closed = len(self.incidents) - sum(map(len, self.open.values()))
            if closed > self._limit + _SPARE:
                self.remove_oldest(closed - self._limit)

    def remove_oldest(self, count: int) -> None:
        """Remove closed incidents. Faults are removed only while they are more than half."""
        closed = sorted(
            (it for it in self.incidents.values() if it.end is not None), key=lambda it: it.end or 0
        )
        faults = [it for it in closed if it.kind == FAULT]
        spare = max(0, len(faults) - (len(closed) - count) // 2)
        kept = {it.number for it in faults[spare:]}
        for it in [it for it in closed if it.number not in kept][:count]:
            del self.incidents[it.number], self._of_node[it.node][it.number]
            if not self._of_node[it.node]:
                del self._of_node[it.node]
            self.unsaved.add(it.number)
            self.removed_until = max(self.removed_until, it.end or 0)
            if it.kind == FAULT:
                self.faults_removed_until = max(self.faults_removed_until, it.end or 0)

    def _recent(self, node: str) -> Iterator[Incident]:
        """Yield the node's open incidents, and then its latest closed ones, the newest first."""
        yield from self.open_on(node)
        for number, _ in zip(reversed(self._of_node.get(node, {})), range(_RECENT), strict=False):
            if self.incidents[number].end is not None:
                yield self.incidents[number]

    def _continued_by(self, found: Incident) -> Incident | None:
        """Return the closed incident that this problem belongs to, ready to be opened again."""
        earlier = [it for it in self._recent(found.node) if it.is_about_the_same(found)]
        if not earlier:
            return None
        last = earlier[0]
        if found.start < (last.end or 0) and found.fault_id == last.fault_id:
            return last
        lately = sum(it.times for it in earlier if found.start - (it.end or 0) < _FLAP_WINDOW)
        is_flapping = found.kind != FAULT and lately >= _FLAPS
        return replace(last, times=last.times + 1, repeated=found.start) if is_flapping else None


def _updated(known: Incident, found: Incident, now: float) -> Incident:
    """The first evidence stays. What was not known at the start is added."""
    lines = tuple(dict.fromkeys((*known.kernel_lines, *found.kernel_lines)))[:_MOST_LINES]
    return replace(
        known,
        kind=FAULT if found.kind == FAULT else known.kind,
        gpu=known.gpu.completed(found.gpu),
        xid=found.xid if known.xid is None else known.xid,
        fault_id=found.fault_id or known.fault_id,
        end=None,
        ending=found.ending if found.fault_id or known.end else known.ending,
        repeated=known.repeated if lines == known.kernel_lines else now,
        process=known.process or found.process,
        kernel_lines=lines,
    )


def _is_a_new_fault(known: Incident, found: Incident) -> bool:
    """Return whether the GPU had recovered, and has failed again during its hold."""
    return bool(known.ending) and not found.ending and found.fault_id not in ("", known.fault_id)


def _is_in_repair(incident: Incident) -> bool:
    return bool(incident.actions) and incident.actions[-1].action.startswith("restart-")


def _was_repaired(incident: Incident) -> bool:
    return bool(incident.actions) and incident.actions[-1].action == Outcome.REPAIRED
