"""Checks each remediation against the cluster's own record, and measures our share of its time."""

from dataclasses import dataclass

from soak.breaches import Breach


@dataclass
class Way:
    """One faulty node's way back to service. Times are monotonic."""

    began: float
    marked: float | None = None
    evicted: float | None = None
    emptied: float | None = None
    asked_to_reboot: bool = False
    rebooted: float | None = None
    tested: bool = False
    ours: float = 0.0
    """Seconds in which only the watch had something to do."""


class Remediations:
    """`breach` takes a kind, a node and a detail."""

    def __init__(self, scale, breach):
        self.ways = {}
        self.running = set()
        self.peak = 0
        self._scale, self._breach = scale, breach
        self._one_has_helped = False
        self._quarantine_full_at = self._full_at = 0.0

    def note_budgets(self, marked, now):
        """The time until a budget was last full is not ours."""
        if marked >= self._scale.most_in_quarantine:
            self._quarantine_full_at = now
        # Many nodes fail at once here, so the first one goes alone.
        if len(self.running) >= (self._scale.most_in_remediation if self._one_has_helped else 1):
            self._full_at = now

    def note_mark(self, node, now):
        if (way := self.ways.get(node)) and way.marked is None:
            way.marked = now
            way.ours += now - max(way.began, self._quarantine_full_at)

    def note_eviction(self, node, now):
        if not (way := self.ways.get(node)):
            return self._breach(Breach.WRONG_ACTION, node, "a healthy node was drained")
        way.evicted = now
        way.ours += now - max(way.marked or now, self._full_at)
        self.running.add(node)
        self.peak = max(self.peak, len(self.running))
        if len(self.running) > self._scale.most_in_remediation:
            self._breach(Breach.OVERRUN, node, f"{len(self.running)} nodes are in remediation")
        return None

    def note_empty(self, node, now):
        if way := self.ways.get(node):
            way.emptied = now

    def note_reboot(self, node, now):
        way = self.ways.get(node)
        if not way or way.emptied is None:
            self._breach(Breach.WRONG_ACTION, node, "it was rebooted while it had work")
        elif way.asked_to_reboot:
            self._breach(Breach.LOOP, node, "it got a second reboot")
        else:
            way.asked_to_reboot = True
            way.ours += now - way.emptied

    def note_test(self, node):
        way = self.ways.get(node)
        if not way or way.rebooted is None:
            self._breach(Breach.WRONG_ACTION, node, "it was tested before a reboot")
        elif way.tested:
            self._breach(Breach.LOOP, node, "it got a second test")
        else:
            way.tested = self._one_has_helped = True
            self.running.discard(node)

    def note_lift(self, node):
        if (way := self.ways.get(node)) and not way.tested:
            self._breach(Breach.WRONG_ACTION, node, "a mark was lifted before the test")

    def end(self, node, now):
        """Call it when the node has no mark any more. Return our seconds."""
        way = self.ways.pop(node)
        self.running.discard(node)
        return way.ours + max(0, now - (way.rebooted or now) - self._scale.hold)
