"""Detects a memory leak in an exporter. High but constant memory use is not a leak."""

from itertools import pairwise

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.text import span

Samples = tuple[tuple[float, float], ...]
"""Times and bytes, oldest first."""

# Counted in sweeps: by default half an hour and six hours. A new exporter grows for ten minutes
# while DCGM fills its cache.
_SHORTEST, _LONGEST = 120, 1440
_MOST_SAMPLES = 48
_PARTS = 4
_LEAST_RISE = 0.005
_WORRYING = 0.7
_MIB = 1 << 20


def with_sample(samples: Samples, now: float, used: float, interval: float) -> Samples:
    kept = [sample for sample in samples if sample[0] > now - _LONGEST * interval]
    if len(kept) >= _MOST_SAMPLES:
        # Drop the sample that is closest to its neighbours, so that the rest stay evenly spread.
        del kept[min(range(1, len(kept) - 1), key=lambda at: kept[at + 1][0] - kept[at - 1][0])]
    return (*kept, (now, used))


def leak_finding(
    node: Node, samples: Samples, ceiling: float | None, interval: float
) -> Finding | None:
    if not samples:
        return Finding(
            Code.MEMORY_UNKNOWN,
            "the exporter's memory use is unknown, so a leak cannot be detected",
            "Install metrics-server, or start dcgm-exporter 4.8.4 or later with "
            "`--enable-exporter-metrics`.",
        )
    if not ceiling:
        return Finding(
            Code.MEMORY_UNKNOWN,
            "the exporter has no memory limit, so a leak cannot be detected",
            "Set a memory limit on the exporter, or give the watch the most that an exporter "
            "should use, as in `--memory-ceiling=2Gi`.",
        )
    watched = samples[-1][0] - samples[0][0]
    if watched < _SHORTEST * interval or len(samples) < 3 * _PARTS:
        return None
    # Garbage collection makes memory use go up and down, so compare only the lowest points.
    size = len(samples) // _PARTS
    recent = samples[-size * _PARTS :]
    floors = [min(used for _, used in recent[at : at + size]) for at in range(0, len(recent), size)]
    rises = [later - earlier for earlier, later in pairwise(floors)]
    steady = min(rises) >= _LEAST_RISE * ceiling and rises[-1] >= sum(rises) / len(rises) / 2
    if not steady or floors[-1] < _WORRYING * ceiling:
        return None
    per_second = rises[-1] / (watched / _PARTS)
    left = max(0, ceiling - samples[-1][1]) / per_second
    if left > _LONGEST * interval:
        return None
    return Finding(
        Code.EXPORTER_LEAKING,
        f"its memory grew from {floors[0] / _MIB:.0f} to {floors[-1] / _MIB:.0f} MiB in "
        f"{span(watched)}, and will reach {ceiling / _MIB:.0f} MiB in about {span(left)}",
        remedies.restart(node.runbook, "Restart the exporter before it runs out of memory."),
    )
