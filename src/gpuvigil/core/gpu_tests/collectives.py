"""Finds the slow node among runs of nccl-tests, by comparison with like runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_high

from msgspec import Struct

from gpuvigil.core.gpu_tests.result import Outcome, Result
from gpuvigil.core.text import counted

_OF_LIKE_RUNS = 0.8
# Below this size, a run measures latency, which varies much more.
_LEAST_SIZE = 32 << 20


class Collective(Struct, frozen=True):
    """One finished run in which no value was wrong."""

    test: str
    nodes: tuple[str, ...]
    kind: tuple[object, ...]
    """Equal for runs that should be equally fast."""
    speeds: Mapping[int, float]
    """The bus bandwidth in GB/s, by the size in bytes."""


def judge_collectives(runs: Sequence[Collective]) -> Iterator[Result]:
    by_kind = defaultdict[object, list[Collective]](list)
    for run in runs:
        by_kind[run.kind].append(run)
    for like in by_kind.values():
        speeds = defaultdict[int, list[float]](list)
        for run in like:
            for size, speed in run.speeds.items():
                speeds[size].append(speed)
        usual = {
            size: (median_high(it), len(it))
            for size, it in speeds.items()
            if len(it) > 1 and size >= _LEAST_SIZE
        }
        judged = [(run, *_judged(run, usual)) for run in like]
        fast = {node for run, is_slow, _ in judged if not is_slow for node in run.nodes}
        for run, is_slow, evidence in judged:
            nodes = [it for it in run.nodes if is_slow and it not in fast] or [*run.nodes]
            if len(nodes) < len(run.nodes):
                evidence += ". The other nodes of this run are fast in another run"
            outcome = Outcome.SLOW if is_slow else Outcome.PASSED
            yield Result(run.test, ",".join(nodes), None, outcome, evidence)


def size_text(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return counted(size, "byte")


def _judged(run: Collective, usual: Mapping[int, tuple[float, int]]) -> tuple[bool, str]:
    size = max(run.speeds.keys() & usual.keys() or run.speeds)
    evidence = f"bus bandwidth {run.speeds[size]:.4g} GB/s at {size_text(size)}"
    if size not in usual:
        return False, f"{evidence}; there is no like run to compare that with"
    speed, runs = usual[size]
    evidence += f"; the median of {runs:,} like runs is {speed:.4g}"
    return run.speeds[size] < _OF_LIKE_RUNS * speed, evidence
