"""Finds the slow GPU or link among the speeds of copies, by comparison with its like."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_high

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.gpu_tests.result import Outcome, Result
from gpuvigil.core.text import counted

HOST = "host"
# Within one node, the CPU sockets and the PCIe switches make healthy GPUs differ more.
_OF_LIKE_NODES, _OF_SIBLINGS = 0.8, 0.7
_ENOUGH_NODES = 3
_ONE_LINK_OF_TWO = 0.45

Pair = tuple[str, str]


class Copies(Struct, frozen=True):
    """One run of one test."""

    test: str
    node: str
    speeds: Mapping[Pair, float]
    """In GB/s, between two GPUs, or between HOST and a GPU."""
    models: Mapping[str, str]

    @property
    def kind(self) -> tuple[object, ...]:
        return self.test, *sorted(self.models.items())


def judge_copies(runs: Sequence[Copies]) -> Iterator[Result]:
    by_kind = defaultdict[object, list[Copies]](list)
    for run in runs:
        by_kind[run.kind].append(run)
    for like in by_kind.values():
        speeds = defaultdict[Pair, list[float]](list)
        for run in like:
            for pair, speed in run.speeds.items():
                speeds[pair].append(speed)
        usual = {pair: median_high(it) for pair, it in speeds.items()}
        common = {pair for pair, it in speeds.items() if 2 * len(it) > len(like)}
        # With enough nodes, a difference that all of them have is their wiring.
        has_enough = len({it.node for it in like}) >= _ENOUGH_NODES
        for run in like:
            slow = {} if has_enough else _below_siblings(run)
            # Where like nodes have peer access, its loss is the slowest copy of all.
            lost = dict.fromkeys(common - run.speeds.keys(), 0.0)
            run = replace(run, speeds={**run.speeds, **lost})
            for pair, speed in run.speeds.items():
                if speed < _OF_LIKE_NODES * usual[pair]:
                    slow[pair] = f"like runs have {usual[pair]:.4g}"
            yield from _slow_results(run, slow) if slow else [_passed(run, len(like))]


def _below_siblings(run: Copies) -> dict[Pair, str]:
    by_models = defaultdict[object, dict[Pair, float]](dict)
    for pair, speed in run.speeds.items():
        by_models[tuple(map(run.models.get, pair))][pair] = speed
    slow: dict[Pair, str] = {}
    for speeds in by_models.values():
        usual = median_high(speeds.values())
        below = {pair: it for pair, it in speeds.items() if it < _OF_SIBLINGS * usual}
        # In a cube mesh, each GPU has two NVLinks to some peers and one to others.
        fast = _by_gpu([it for it in speeds if it not in below and it[::-1] not in below])
        below = {
            pair: it
            for pair, it in below.items()
            if not (it >= _ONE_LINK_OF_TWO * usual and all(map(fast.get, pair)))
        }
        slow |= dict.fromkeys(below, f"its siblings have {usual:.4g}")
    # Where each GPU has as many slow peers, that is the wiring.
    counts = _by_gpu(slow)
    is_wiring = len(counts) == len(_by_gpu(run.speeds)) > 2 and len({*counts.values()}) == 1
    return {} if is_wiring else slow


def _slow_results(run: Copies, slow: Mapping[Pair, str]) -> Iterator[Result]:
    def result(gpu: str | None, pairs: Sequence[Pair]) -> Result:
        pair = min(pairs, key=run.speeds.__getitem__)
        ends = " and ".join("the host" if it == HOST else f"GPU {it}" for it in pair)
        more = f". {len(pairs):,} of its copies are slow" if len(pairs) > 1 else ""
        evidence = f"{run.speeds[pair]:.4g} GB/s between {ends}; {slow[pair]}{more}"
        return Result(run.test, run.node, gpu, Outcome.SLOW, evidence)

    copies, left = _by_gpu(run.speeds), [*slow]
    # Each peer of a slow GPU has a slow copy too, so the GPU with the most comes first.
    while left:
        gpu, count = _by_gpu(left).most_common(1)[0]
        own = [it for it in left if gpu in it]
        is_one_link = len({end for it in own for end in it} - {HOST, gpu}) == 1
        if is_one_link or 2 * count < copies[gpu]:
            yield result(None, own)
        else:
            yield result(gpu, own)
        left = [it for it in left if gpu not in it]


def _passed(run: Copies, like_runs: int) -> Result:
    low, high = min(run.speeds.values()), max(run.speeds.values())
    speeds = f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
    gpus = len(_by_gpu(run.speeds))
    alone = "; there is nothing to compare that with" if gpus == like_runs == 1 else ""
    evidence = f"{speeds} GB/s on {counted(gpus, 'GPU')}{alone}"
    return Result(run.test, run.node, None, Outcome.PASSED, evidence)


def _by_gpu(pairs: Sequence[Pair] | Mapping[Pair, object]) -> Counter[str]:
    return Counter(end for pair in pairs for end in pair if end != HOST)
