"""Adds up GPU time from a timeline."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest
from operator import add

from msgspec import Struct
from msgspec.structs import astuple

from gpuvigil.core.history.timeline import GpuCounts, Timeline


class GpuTime(Struct, frozen=True):
    """In GPU seconds."""

    total: float = 0.0
    monitored: float = 0.0
    not_monitored: float = 0.0
    in_service: float = 0.0
    out_of_service: float = 0.0

    def __add__(self, other: "GpuTime") -> "GpuTime":
        return GpuTime(*map(add, astuple(self), astuple(other)))

    @property
    def monitoring(self) -> dict[str, float]:
        """The shares of the total. Empty if there was no GPU."""
        return self._shares(monitored=self.monitored, not_monitored=self.not_monitored)

    @property
    def service(self) -> dict[str, float]:
        return self._shares(in_service=self.in_service, out_of_service=self.out_of_service)

    def _shares(self, **known: float) -> dict[str, float]:
        known["unknown"] = max(0, self.total - sum(known.values()))
        return {name: round(it / self.total, 9) for name, it in known.items()} if self.total else {}


def gpu_times(
    timeline: Timeline, nodes: Iterable[str], bounds: Sequence[float]
) -> dict[str, list[GpuTime]]:
    """Return, by pool, the GPU time of these nodes between each two of the rising `bounds`."""
    began = timeline.watched[0][0] if timeline.watched else bounds[-1]
    changes = defaultdict[str, defaultdict[float, Counter[GpuCounts]]](lambda: defaultdict(Counter))
    for node in nodes:
        spans = timeline.nodes.get(node, [])
        for span, following in zip_longest(spans, spans[1:]):
            # Nodes that the first watch found were there before it, in an unknown state.
            start = bounds[0] if span is spans[0] and span.start <= began else span.start
            start, end = max(start, bounds[0]), following.start if following else bounds[-1]
            if start < min(end, bounds[-1]):
                changes[span.pool][start][span.counts] += 1
                changes[span.pool][end][span.counts] -= 1
    return {pool: _added_up(it, timeline.watched, bounds) for pool, it in changes.items()}


def _added_up(
    changes: dict[float, Counter[GpuCounts]],
    watched: Sequence[tuple[float, float]],
    bounds: Sequence[float],
) -> list[GpuTime]:
    watches = Counter[float]()
    for start, end in watched:
        watches[max(start, bounds[0])] += 1
        watches[max(end, bounds[0])] -= 1
    moments = sorted(it for it in {*changes, *watches, *bounds} if it <= bounds[-1])
    counts, running, period = [0] * 5, 0, 0
    sums = [[0.0] * 5 for _ in bounds[1:]]
    for moment, following in pairwise(moments):
        for change, nodes in changes[moment].items() if moment in changes else ():
            counts = [old + nodes * it for old, it in zip(counts, astuple(change), strict=True)]
        running += watches[moment]
        while moment >= bounds[period + 1]:
            period += 1
        for at in range(len(counts) if running else 1):
            sums[period][at] += counts[at] * (following - moment)
    return [GpuTime(*it) for it in sums]
