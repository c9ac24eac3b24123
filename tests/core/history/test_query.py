import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.core.errors import InputError
from gpuvigil.core.history.availability import GpuTime, gpu_times
from gpuvigil.core.history.incident import GpuFacts, Incident, Workload
from gpuvigil.core.history.query import Question, answer, check_names
from gpuvigil.core.history.stored import VERSION, Head, History
from gpuvigil.core.history.timeline import GpuCounts, Timeline
from gpuvigil.core.history.workloads import GpuUse, ScheduledWorkload, affected
from gpuvigil.report.history.words import percent, verdict
from tests.support.history import HEALTHY


def history_of(*incidents, timeline=None):
    return History(Head(VERSION, 0, 0, 0, timeline=timeline or Timeline()), incidents)


def fault(node, start, uuid="GPU-1", serial="", code="xid", kind="gpu", **more):
    return Incident(node, code, kind, start, "evidence", GpuFacts(uuid, serial=serial), **more)


def test_gpu_time_of_the_fleet_a_pool_and_a_node():
    timeline = Timeline([(100, 400), (600, 900)])
    timeline.note("a", HEALTHY, "train", 100)
    timeline.note("a", GpuCounts(8, 7, 1, 0, 8), "train", 300)
    timeline.note("a", HEALTHY, "train", 700)
    timeline.note("b", GpuCounts(2, 2, 0, 2, 0), "serve", 200)
    timeline.note("b", GpuCounts(), "serve", 800)

    def time(**question):
        return answer(history_of(timeline=timeline), Question(1000, **question), 1000).gpu_time

    assert time(pool="train") == GpuTime(8000, 8 * 400 + 7 * 200, 200, 8 * 400, 8 * 200)
    assert time(node="b") == GpuTime(2 * 600, 2 * 400, 0, 2 * 400, 0)
    assert time() == time(pool="train") + time(node="b")
    assert time(node="a").service == {"in_service": 0.4, "out_of_service": 0.2, "unknown": 0.4}


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 8)), min_size=1, max_size=30),
    st.lists(st.integers(0, 40), min_size=2, max_size=8, unique=True).map(sorted),
)
def test_gpu_time_equals_a_count_of_each_second(changes, edges):
    timeline, current, due = Timeline([*zip(edges[::2], edges[1::2], strict=False)]), {}, 0
    for second in range(40):
        if second < len(changes):
            node, current[node] = changes[second][0], changes[second][1]
            timeline.note(node, GpuCounts(8, in_service=current[node]), "", second)
        if second >= 5 and any(start <= second < end for start, end in timeline.watched):
            due += sum(current.values())
    periods = gpu_times(timeline, "ab", [5, 6, 20, 40])[""]
    assert sum(it.in_service for it in periods) == due


def test_forgotten_time_is_unknown():
    timeline = Timeline([(0, 100)])
    for second in range(100):
        timeline.note("a", GpuCounts(1, in_service=1, monitored=second % 2), "", second)
    assert timeline.forget_oldest()
    (time,) = gpu_times(timeline, "a", [0, 100])[""]
    assert (time.total, time.in_service, len(timeline.nodes["a"])) == (100, 75, 75)


def test_a_gpu_that_moves_is_known_by_its_serial():
    history = history_of(
        fault("a", 100, "GPU-1", "165", end=200),
        fault("a", 110, "GPU-1", code="gpu-lost", end=200),
        fault("b", 500, "GPU-9", "165"),
        fault("b", 900, "GPU-2", "166", code="exporter-frozen", kind="monitoring"),
    )
    found = answer(history, Question(node="b"), 1000)
    assert [(it.serial, it.failures, it.nodes) for it in found.gpus] == [("165", 2, ["a", "b"])]
    assert found.nodes == []


def test_times_to_detect_and_to_return():
    incidents = (fault("a", 0, detected=it, end=100 * it) for it in (1, 2, 9))
    found = answer(history_of(*incidents, fault("a", 0)), Question(), 1000)
    assert (found.time_to_detect["gpu"].median, found.time_to_return["gpu"].longest) == (2, 900)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("team-a/train-0", "Yes"),
        ("train-*", "Yes"),
        ("77", "Perhaps"),
        ("7", "No recorded incident names 7, but the workloads of 1 incident are unknown and 100%"),
        ("slow", "No fault is recorded"),
    ],
)
def test_did_hardware_kill_my_job(name, start):
    history = history_of(
        fault("a", 1, workloads=(Workload("team-a/train-0", True), Workload("77_3", False))),
        fault("b", 1, kind="degraded", workloads=(Workload("x/slow", True),)),
        fault("c", 1),
    )
    assert verdict(answer(history, Question(workload=name), 10)).startswith(start)


def test_a_wrong_name_is_an_error():
    with pytest.raises(InputError, match="Did you mean gpu-01"):
        check_names(history_of(fault("gpu-01", 1)), Question(node="gpu01"))
    with pytest.raises(InputError, match="no pool named x"):
        check_names(history_of(), Question(pool="x"))


def test_only_all_is_100_percent():
    assert [*map(percent, (1, 0.999999, 0.29, 1e-7, 0))] == [
        "100%",
        "99.99%",
        "29%",
        "<0.01%",
        "0%",
    ]


@pytest.mark.parametrize(
    ("uuid", "by_index", "due"),
    [
        ("A", {0: "A", 1: "B"}, "+all +claim-a +job-0 +page-a -plain -some"),
        ("B", {0: "A", 1: "B"}, "+all +page-b -plain -some"),
        ("B", {}, "+all +page-b -job-0 -plain -some"),
        ("", {}, "-all -claim-a -job-0 -page-a -page-b -plain -some"),
    ],
)
def test_a_workload_is_on_the_gpu_or_only_on_its_node(uuid, by_index, due):
    use = GpuUse({"page-a": {"A"}, "page-b": {"B"}}, frozenset("AB"), by_index)
    scheduled = [
        ScheduledWorkload("page-b"),
        ScheduledWorkload("plain"),
        ScheduledWorkload("claim-a", uuids=frozenset("A")),
        ScheduledWorkload("job-0", gres_indexes=frozenset({0}), gres_count=2),
        ScheduledWorkload("all", gres_indexes=frozenset({0, 1}), gres_count=2),
        ScheduledWorkload("some", gres_indexes=frozenset({0}), gres_count=1),
    ]
    found = affected(GpuFacts(uuid), use, scheduled)
    assert " ".join(f"{'-+'[it.on_gpu]}{it.name}" for it in found) == due
