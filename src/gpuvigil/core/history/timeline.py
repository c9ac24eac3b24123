"""Records how many GPUs of each node were monitored and in service, and when a watch saw that.

These types are a stored format. Only changes are stored, so a healthy node has one span.
"""

from collections.abc import Sequence, Set

from msgspec import Struct

from gpuvigil.core.history.incident import FAULT, Incident
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.monitoring.diagnosis import Diagnosis

MOST_CHANGES = 50_000
_MOST_OF_A_NODE, _MOST_RUNS = 5_000, 5_000


class GpuCounts(Struct, frozen=True, array_like=True, gc=False):
    """The GPUs that are in neither count of a pair are unknown."""

    gpus: int = 0
    monitored: int = 0
    not_monitored: int = 0
    in_service: int = 0
    out_of_service: int = 0


class Span(Struct, frozen=True, array_like=True, gc=False):
    """It lasts until the node's next span."""

    start: float
    counts: GpuCounts
    pool: str = ""


class Timeline(Struct):
    watched: list[tuple[float, float]] = []
    """The times in which a watch ran. At all other times, each GPU is unknown."""
    nodes: dict[str, list[Span]] = {}

    def copy(self) -> "Timeline":
        return Timeline([*self.watched], {node: [*spans] for node, spans in self.nodes.items()})

    def note_watched(self, now: float, is_continued: bool) -> None:
        if is_continued and self.watched:
            self.watched[-1] = self.watched[-1][0], now
        else:
            # The clock may be behind the clock of the last watch.
            self.watched = [(start, min(end, now)) for start, end in self.watched if start < now]
            self.watched = [*self.watched[-_MOST_RUNS:], (now, now)]

    def note(self, node: str, counts: GpuCounts, pool: str, now: float) -> None:
        spans = self.nodes.get(node)
        if not spans:
            if counts.gpus:
                self.nodes[node] = [Span(now, counts, pool)]
        elif spans[-1].counts != counts or spans[-1].pool != pool:
            spans.append(Span(max(now, spans[-1].start), counts, pool))
            if len(spans) > _MOST_OF_A_NODE:
                # A node that flaps loses its own past, and not that of the others.
                first = spans[0]
                spans[: _MOST_OF_A_NODE // 4] = [
                    Span(first.start, GpuCounts(first.counts.gpus), first.pool)
                ]

    def trim(self) -> None:
        if sum(map(len, self.nodes.values())) - len(self.nodes) > MOST_CHANGES:
            self.forget_oldest()

    def forget_oldest(self) -> bool:
        """Make the time of the oldest quarter of the changes unknown. False if there are none."""
        starts = sorted(it.start for spans in self.nodes.values() for it in spans[1:])
        if not starts:
            return False
        until = starts[len(starts) // 4]
        self.watched = [(max(start, until), end) for start, end in self.watched if end >= until]
        for node, spans in list(self.nodes.items()):
            del spans[: max(0, sum(it.start <= until for it in spans) - 1)]
            if len(spans) == 1 and not spans[0].counts.gpus:
                del self.nodes[node]
        return True


def gpu_counts(
    shown: Diagnosis, incidents: Sequence[Incident], answering: Set[str], is_held_whole: bool
) -> GpuCounts:
    """`incidents` are the node's open ones. `answering` has the GPUs that answer its agent."""
    node, devices = shown.node, shown.devices
    if node.is_excluded:
        return GpuCounts()
    gpus = max(0 if node.expected_may_be_shares and devices else node.expected or 0, len(devices))
    if node.unavailable and not node.starting:
        return GpuCounts(gpus, not_monitored=gpus, out_of_service=gpus)

    problems = shown.problems if shown.findings else ()
    faults = [it for it in incidents if it.kind == FAULT]
    is_all_out = is_held_whole or not all(it.gpu for it in faults)
    out = gpus if is_all_out else min(gpus, len({it.gpu.uuid or it.gpu.pci for it in faults}))
    if not shown.seen or Code.UNDECIDED in problems:
        return GpuCounts(gpus, out_of_service=out)
    working = {*answering, *(it.uuid for it in devices if it.exported)}
    working -= {it.gpu.uuid for it in faults}
    in_service = 0 if Code.AGENT_UNHEARD in problems else min(gpus - out, len(working))
    if Code.PAGE_REJECTED in problems:
        return GpuCounts(gpus, 0, gpus, in_service, out)
    wrong = {it.gpu for it in shown.findings if it.kind is Kind.MONITORING}
    fresh = [
        it.fresh
        for it in devices
        if it.exported and it.scraped is not False and it.uuid not in wrong
    ]
    monitored = fresh.count(True)
    return GpuCounts(gpus, monitored, gpus - monitored - fresh.count(None), in_service, out)
