"""Adds up GPU time from a timeline."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise, zip_longest
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

from gpuvigil.core.history.timeline import GpuCounts, Timeline

_Stretch = tuple[float, float]
"""A start and an end."""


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
    groups = defaultdict[tuple[str, GpuCounts], list[_Stretch]](list)
    for node in nodes:
        spans = timeline.nodes.get(node, [])
        for span, following in zip_longest(spans, spans[1:]):
            # Nodes that the first watch found were there before it, in an unknown state.
            start = bounds[0] if span is spans[0] and span.start <= began else span.start
            end = following.start if following else bounds[-1]
            if start < end and start < bounds[-1] and end > bounds[0]:
                groups[span.pool, span.counts].append((start, end))

    sums = defaultdict[str, list[GpuTime]](lambda: [GpuTime()] * (len(bounds) - 1))
    watched_clock = _watched_clock(timeline.watched)
    for (pool, counts), stretches in groups.items():
        whole = _covered(stretches, bounds, lambda time: time - bounds[0])
        watched = _covered(stretches, bounds, watched_clock)
        gpus, *known = astuple(counts)
        sums[pool] = [
            before + GpuTime(gpus * seconds, *(it * seen for it in known))
            for before, seconds, seen in zip(sums[pool], whole, watched, strict=True)
        ]
    return dict(sums)


def _watched_clock(watched: Sequence[_Stretch]) -> Callable[[float], float]:
    """Return a clock that moves only while a watch runs."""
    starts = [start for start, _ in watched]
    totals = [0, *accumulate(max(0, end - start) for start, end in watched)]

    def clock(time: float) -> float:
        runs = bisect(starts, time)
        return runs and min(totals[runs], totals[runs - 1] + time - starts[runs - 1])

    return clock


def _covered(
    stretches: Sequence[_Stretch], bounds: Sequence[float], clock: Callable[[float], float]
) -> list[float]:
    """Return the sum of the stretches' seconds between each two bounds, by that clock."""

    def seconds_since(moments: Iterable[float]) -> list[float]:
        """For each bound: the sum of the seconds since each earlier moment."""
        times = sorted(map(clock, moments))
        sums = [0, *accumulate(times)]
        return [(count := bisect(times, it)) * it - sums[count] for it in map(clock, bounds)]

    since_starts, since_ends = map(seconds_since, zip(*stretches, strict=True))
    until = map(sub, since_starts, since_ends)
    # Rounding makes a period that nothing covers exactly 0.
    return [round(high - low, 3) for low, high in pairwise(until)]
