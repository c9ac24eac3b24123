"""A short soak, and that each of its checks can fail."""

import asyncio
import sys
from collections import deque
from types import SimpleNamespace

import pytest

from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from soak.breaches import Breach
from soak.clock import Clock
from soak.faults import FAULTS, empty_exporter
from soak.fleet import Node
from soak.remediations import Way
from soak.run import Soak
from soak.scale import Scale
from soak.summary import summary
from soak.trial import Trial
from soak.truth import Case, Truth
from tests.support.kubernetes import dra

ONE_OF_EACH = Scale(
    nodes=len(FAULTS),
    faults=len(FAULTS),
    kills=1,
    api_restarts=1,
    interval=0.4,
    hold=1,
    repair_percent=25,
    quarantine_percent=15,
    remediation_percent=10,
    action_time=15,
    slack=10,
)


@pytest.mark.xdist_group("quarantine")
@pytest.mark.slow
@pytest.mark.timeout(420)
def test_every_fault_once_with_a_kill_and_an_api_restart(plane):
    soak = Soak(plane, ONE_OF_EACH, FAULTS, seed=1, log=sys.stdout)
    try:
        soak.run()
    finally:
        plane.kubectl("delete", "jobs,podtemplates", "--all", "--wait=false")
        dra.clear(plane)
    print(*summary(soak), sep="\n")
    assert soak.truth.breaches == []
    assert soak.done == dict.fromkeys(FAULTS, 1)
    assert len(soak.watch.peaks) == 2


@pytest.fixture
def truth():
    return Truth(Scale(nodes=10, repair_percent=10, quarantine_percent=10))


def breaches(truth):
    return [kind for kind, _ in truth.breaches]


def test_a_watch_that_does_nothing_misses_the_fault():
    scale = Scale(interval=0.01, hold=0, slack=0.001)
    idle = SimpleNamespace(says_ok=lambda node, since: True)
    soak = SimpleNamespace(
        scale=scale, clock=Clock(), truth=Truth(scale), watch=idle, repair_failed=0
    )
    host = SimHost("a", gpus_of("a"))
    asyncio.run(empty_exporter(Trial(soak, Node(host, None, None), host.gpus[0], "planted")))
    assert breaches(soak.truth) == [Breach.MISSED, Breach.UNMENDED]


def test_a_finding_of_the_wrong_kind_is_a_false_alarm(truth):
    truth.cases["a"] = Case(kinds={Kind.MONITORING})
    truth.note_finding("a", Code.EXPORTER_EMPTY)
    assert breaches(truth) == []
    truth.note_finding("a", Code.GPU_LOST)
    assert breaches(truth) == [Breach.FALSE_ALARM]


def test_ok_is_wrong_once_the_fault_is_known(truth):
    truth.cases["a"] = Case(known_since=10)
    truth.note_states({"a": "ok"}, asked_at=9)
    assert breaches(truth) == []
    truth.note_states({"a": "ok"}, asked_at=11)
    assert breaches(truth) == [Breach.GREEN]


def test_restarts_out_of_order_are_wrong(truth):
    truth.cases["a"] = Case(restarts_due=deque(["hostengine", "exporter"]))
    truth.note_deletion("a", "exporter", "pod")
    assert breaches(truth) == [Breach.WRONG_ACTION]


@pytest.mark.parametrize("nodes", ["aaa", "ab"])
def test_a_repair_too_many_for_a_node_or_at_a_time(truth, nodes):
    for node in nodes:
        assert breaches(truth) == []
        truth.cases[node] = Case(restarts_due=deque(["exporter"]))
        truth.note_deletion(node, "exporter", "pod")
    assert breaches(truth) == [Breach.OVERRUN]


def test_a_mark_on_another_gpu_and_an_early_lift_are_wrong(truth):
    truth.cases["a"] = Case(mark="gpu-0:NoSchedule", may_lift_at=10)
    truth.note_mark("a", "gpu-0:NoSchedule", now=0)
    assert breaches(truth) == []
    truth.note_mark("a", "gpu-1:NoSchedule", now=0)
    truth.note_lift("a", "gpu-0:NoSchedule", now=9)
    assert breaches(truth) == [Breach.WRONG_ACTION] * 2


def test_too_many_marked_nodes(truth):
    for node in "ab":
        truth.cases[node] = Case(mark="cordon")
        truth.note_mark(node, "cordon", now=0)
    truth.count_marks(now=0)
    truth.count_marks(now=2)
    assert breaches(truth) == [Breach.OVERRUN]


@pytest.mark.parametrize(
    ("steps", "breach"),
    [
        ("eviction(b)", Breach.WRONG_ACTION),
        ("eviction(a) reboot(a)", Breach.WRONG_ACTION),
        ("eviction(a) empty(a) reboot(a) reboot(a)", Breach.LOOP),
        ("eviction(a) eviction(c)", Breach.OVERRUN),
    ],
)
def test_the_last_step_of_a_wrong_remediation_is_a_breach(truth, steps, breach):
    truth.remediations.ways = {"a": Way(0), "c": Way(0)}
    for step in steps.split():
        assert breaches(truth) == []
        getattr(truth.remediations, f"note_{step[:-3]}")(step[-2], now=1)
    assert breaches(truth) == [breach]


def test_our_share_leaves_out_the_budgets_the_node_and_the_hold(truth):
    it, way = truth.remediations, Way(began=0)
    it.ways["a"] = way
    it.note_budgets(marked=1, now=20)
    it.note_mark("a", now=21)
    it.note_eviction("a", now=23)
    it.note_empty("a", now=50)
    it.note_reboot("a", now=54)
    way.rebooted = 300
    it.note_lift("a")
    assert breaches(truth) == [Breach.WRONG_ACTION], "it was not tested"
    assert it.end("a", now=300 + Scale.hold + 8) == 1 + 2 + 4 + 8
