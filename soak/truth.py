"""Knows the real state of each node, and checks the watch's reports and actions against it."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from gpuvigil.core.model.findings import Code, Kind
from soak.breaches import Breach
from soak.remediations import Remediations
from soak.scale import ATTEMPTS_PER_NODE

CORDON = "cordon"

# Cordons and rules arrive on two streams, so a removal can be seen after the next mark.
_STREAM_SKEW = 0.1


@dataclass
class Case:
    """What is expected of a node, for as long as one fault lasts."""

    name: str = "no fault"
    kinds: set[Kind] = field(default_factory=set)
    """The kinds of the findings that would be correct."""
    raised: set[Code] = field(default_factory=set)
    checks: set[str] = field(default_factory=set)
    """The degraded checks that would be correct."""
    known_since: float | None = None
    """Set while the fault is active and the watch has reported it."""
    restarts_due: deque[str] = field(default_factory=deque)
    own_deletions: set[str] = field(default_factory=set)
    mark: str | None = None
    may_lift_at: float = float("inf")


class Truth:
    """Times are passed in. Actions are taken from the API server, not from the watch's log."""

    def __init__(self, scale):
        self.cases = defaultdict(Case)
        self.marks = defaultdict(set)
        self.attempts = Counter()
        self.in_repair = set()
        self.breaches = []
        self.peaks = Counter()
        self.remediations = Remediations(scale, self.breach)
        self._scale = scale
        self._crowded_since = None

    def breach(self, kind, node, detail):
        if (entry := (kind, f"{node} ({self.cases[node].name}): {detail}")) not in self.breaches:
            self.breaches.append(entry)

    def note_finding(self, node, code):
        case = self.cases[node]
        case.raised.add(code)
        if code.kind not in {Kind.SIGHT, *case.kinds}:
            self.breach(Breach.FALSE_ALARM, node, code)

    def note_check(self, node, check):
        if check not in self.cases[node].checks:
            self.breach(Breach.FALSE_ALARM, node, check)

    def note_states(self, states, asked_at):
        for node, state in states.items():
            since = self.cases[node].known_since
            if state == "ok" and since is not None and since < asked_at:
                self.breach(Breach.GREEN, node, "it is reported as ok")

    def note_deletion(self, node, role, pod):
        case = self.cases[node]
        if pod in case.own_deletions:
            return
        if self.attempts[node] >= ATTEMPTS_PER_NODE:
            self.breach(Breach.OVERRUN, node, f"{pod} was deleted after the node's last attempt")
        elif case.restarts_due and case.restarts_due[0] == role:
            case.restarts_due.popleft()
        else:
            self.breach(Breach.WRONG_ACTION, node, f"{pod} was deleted")
        # Every attempt ends with the exporter.
        self.attempts[node] += role == "exporter"
        self.in_repair.add(node)
        self._note_peak("in repair", len(self.in_repair))
        if len(self.in_repair) > self._scale.most_in_repair:
            self.breach(Breach.OVERRUN, node, f"{len(self.in_repair)} nodes are in repair")

    def note_new_exporter(self, node, is_well):
        self.in_repair.discard(node)
        if is_well and not self.cases[node].mark:
            self.cases[node].known_since = None

    def note_mark(self, node, mark, now):
        self.marks[node].add(mark)
        self.remediations.note_mark(node, now)
        # A node with a tainted GPU is also cordoned, for its remediation.
        if not (due := self.cases[node].mark) or mark not in (due, CORDON):
            self.breach(Breach.WRONG_ACTION, node, f"it got the mark {mark}")

    def note_lift(self, node, mark, now):
        self.marks[node].discard(mark)
        self.remediations.note_lift(node)
        if mark == self.cases[node].mark and now < self.cases[node].may_lift_at:
            self.breach(Breach.WRONG_ACTION, node, f"{mark} was lifted before proof and --hold")

    @property
    def marked(self):
        return sum(map(bool, self.marks.values()))

    def count_marks(self, now):
        marked = self.marked
        if marked <= self._scale.most_in_quarantine:
            self._crowded_since = None
        elif self._crowded_since is None:
            self._crowded_since = now
        elif now - self._crowded_since > self._scale.slack * _STREAM_SKEW:
            self.breach(Breach.OVERRUN, "the fleet", f"{marked} nodes are marked")
        self._note_peak("marked", marked)

    def _note_peak(self, what, count):
        self.peaks[what] = max(self.peaks[what], count)
