"""Answers a question about the history: incidents, availability, delays and repeat offenders."""

import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from statistics import median

from msgspec import Struct

from gpuvigil.core.errors import no_such
from gpuvigil.core.history.availability import GpuTime, gpu_times
from gpuvigil.core.history.incident import HARDWARE, KINDS, Incident, Workload
from gpuvigil.core.history.stored import History
from gpuvigil.core.history.timeline import Timeline
from gpuvigil.core.model.ledger import DAY, HOUR, WEEK
from gpuvigil.core.text import natural_order

_MOST_PERIODS = 32
_PERIODS = (1, 10, 60, 300, 900, HOUR, 6 * HOUR, DAY, WEEK)
_SAME_FAILURE = 60.0


class Question(Struct, frozen=True):
    since: float = WEEK
    """How many seconds to look back."""
    node: str | None = None
    pool: str | None = None
    workload: str | None = None

    def workloads_in(self, incident: Incident) -> list[Workload]:
        """A pod matches with or without its namespace, and a job also by the id of its array."""
        return [
            it
            for it in incident.workloads or ()
            for names in [
                (it.name, it.job_id, it.name.partition("/")[2], re.split("[_+]", it.name)[0])
            ]
            if any(fnmatchcase(name, self.workload or "*") for name in names if name)
        ]


class Period(Struct, frozen=True):
    start: float
    gpu_time: GpuTime
    incidents: Counter[str]
    """How many of each kind began in it."""


class Delay(Struct, frozen=True):
    incidents: int
    median: float
    longest: float


class Offender(Struct, frozen=True):
    """A GPU or a node that has failed or was degraded more than once."""

    failures: int
    incidents: Sequence[Incident]

    @property
    def serial(self) -> str:
        return max(it.gpu.serial for it in self.incidents)

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(it.node for it in self.incidents))

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys(it.code for it in self.incidents))


class Answer(Struct, frozen=True):
    question: Question
    history: History
    start: float
    end: float
    is_recorded: bool
    """Whether a watch records the history now."""
    incidents: Sequence[Incident]
    """Oldest first."""
    without_workloads: int
    """Hardware incidents of that time whose workloads are not known."""
    periods: Sequence[Period]
    pools: Mapping[str, GpuTime]
    time_to_detect: Mapping[str, Delay]
    time_to_return: Mapping[str, Delay]
    """Both by kind."""
    gpus: Sequence[Offender]
    nodes: Sequence[Offender]

    @property
    def gpu_time(self) -> GpuTime:
        return sum(self.pools.values(), GpuTime())


def answer(history: History, question: Question, now: float) -> Answer:
    head = history.head
    timeline = head.timeline if head else Timeline()
    is_recorded = bool(head and head.is_written(now))
    # The seconds since a running watch last wrote are no gap.
    end = head.time if head and is_recorded else now
    start = max(0, end - question.since)

    recent = sorted(
        (it for it in history.incidents if it.end is None or it.end >= start),
        key=lambda it: it.start,
    )
    in_scope = [
        it for it in recent if question.node in (None, it.node) and question.pool in (None, it.pool)
    ]
    chosen = [it for it in in_scope if not question.workload or question.workloads_in(it)]
    bounds = _bounds(start, end)
    by_pool = gpu_times(timeline, [question.node] if question.node else timeline.nodes, bounds)
    pools = sorted(by_pool, key=lambda it: (not it, it))
    by_pool = {it: by_pool[it] for it in pools if question.pool in (None, it)}
    begun = Counter((min(bisect(bounds, it.start), len(bounds) - 1) - 1, it.kind) for it in chosen)
    periods = [
        Period(
            low,
            sum((it[at] for it in by_pool.values()), GpuTime()),
            Counter({kind: count for (period, kind), count in begun.items() if period == at}),
        )
        for at, low in enumerate(bounds[:-1])
    ]
    hardware = [it for it in recent if it.kind in HARDWARE]
    serials = {it.gpu.uuid: it.gpu.serial for it in history.incidents if it.gpu.serial}
    return Answer(
        question,
        history,
        start,
        end,
        is_recorded,
        chosen,
        sum(
            it.lookup_time is not None or bool(it.workloads_error)
            for it in in_scope
            if it.kind in HARDWARE
        ),
        periods,
        {pool: sum(it, GpuTime()) for pool, it in by_pool.items()},
        _delays(chosen, lambda it: it.detected),
        _delays(chosen, lambda it: it.end if it.times == 1 else None),
        _offenders(hardware, chosen, lambda it: serials.get(it.gpu.uuid) or it.gpu.uuid),
        _offenders(hardware, chosen, lambda it: it.node),
    )


def check_names(history: History, question: Question) -> None:
    """Raise InputError for a node or a pool that the history does not know."""
    if history.head and question.node and question.node not in history.nodes:
        raise no_such("node", question.node, history.nodes, "No watch has recorded it yet.")
    if history.head and question.pool and question.pool not in history.pools:
        hint = "Pools come from the watch's policy file."
        raise no_such("pool", question.pool, history.pools, hint)


def _bounds(start: float, end: float) -> list[float]:
    """Divide the time into periods that start at whole minutes, hours or days of UTC."""
    least = (end - start) / (_MOST_PERIODS - 1)
    size = next((it for it in _PERIODS if it >= least), math.ceil(least / WEEK) * WEEK)
    inner = range(math.floor(start / size) + 1, math.ceil(end / size))
    return [start, *(size * it for it in inner), end]


def _delays(
    incidents: Sequence[Incident], moment: Callable[[Incident], float | None]
) -> dict[str, Delay]:
    seconds: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for it in incidents:
        if (time := moment(it)) is not None:
            seconds.setdefault(it.kind, []).append(time - it.start)
    return {kind: Delay(len(it), median(it), max(it)) for kind, it in seconds.items() if it}


def _offenders(
    hardware: Iterable[Incident], chosen: Iterable[Incident], key: Callable[[Incident], str]
) -> list[Offender]:
    """A GPU's incidents on other nodes count too."""
    wanted, groups = set(map(key, chosen)) - {""}, defaultdict[str, list[Incident]](list)
    for it in hardware:
        if (name := key(it)) in wanted:
            groups[name].append(it)
    found = [Offender(count, it) for it in groups.values() if (count := _failures(it)) > 1]
    return sorted(found, key=lambda it: (-it.failures, natural_order(it.incidents[-1].node)))


def _failures(incidents: Sequence[Incident]) -> int:
    """One failure can cause several incidents at once. They count as one."""
    count, last = 0, -math.inf
    for it in incidents:
        count += (it.start - last > _SAME_FAILURE) + it.times - 1
        last = it.start
    return count
