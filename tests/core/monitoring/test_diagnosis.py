import random
from dataclasses import replace
from itertools import count, cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.scrape import (
    ENERGY,
    ENGINE_ACTIVE,
    GPU_UTIL,
    LAST_XID,
    POWER,
    ROW_REMAP_FAILURE,
    Failure,
)
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import Counts
from gpuvigil.core.monitoring.symptoms import NOT_ON_MIG
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support.virtual import INTERVAL, Slow, exporter, run, until

GPUS = gpus_of("node-a")
HEALTHY = exporter(GPUS)
REFUSED = Failure(Code.EXPORTER_DOWN, "connection refused")
HUNG = Slow(10, Failure(Code.EXPORTER_HUNG, "no answer"))
NO_ENERGY = frozenset({ENERGY})


def changed(which=range(8), **changes):
    return [replace(gpu, **changes) if gpu.index in which else gpu for gpu in GPUS]


def once(answer, at_request):
    requests = count()
    return lambda now: answer if next(requests) == at_request else HEALTHY(now)


LOOK_ALIKES = {
    "busy": HEALTHY,
    "idle": exporter(changed(busy=False)),
    "busy vGPUs": exporter(changed(virtual=True)),
    "MIG everywhere": exporter(changed(mig_instances=7)),
    "MIG on half": exporter(changed(range(4), mig_instances=3)),
    "MIG on, no instance yet": exporter(
        [
            *changed([0], mig_instances=2)[:7],
            replace(GPUS[7], lost_fields={*NOT_ON_MIG, ENGINE_ACTIVE}),
        ]
    ),
    "mixed models": exporter(changed([6, 7], model="Tesla T4", lost_fields={ROW_REMAP_FAILURE})),
    "values repeat for two intervals": exporter(GPUS, every=2 * INTERVAL + 1),
    "a counter that restarts": until(20, HEALTHY, exporter(changed(overrides=((ENERGY, 900),)))),
    "a counter that is always 0": exporter(changed(overrides=((ENERGY, 0),))),
    "pod labels change": lambda now: exporter(changed(pods=(f"a-{now}", f"b-{now}")))(now),
    "empty during a reload": until(3, lambda _: b"", HEALTHY),
    "a reload later on": until(7, HEALTHY, until(10, lambda _: b"", HEALTHY)),
    "empty until it first collects": until(INTERVAL - 1, lambda _: b"", HEALTHY),
    "profiling starts late": until(
        20, exporter(changed([1], lost_fields={ENGINE_ACTIVE})), HEALTHY
    ),
    "first answer refused": once(REFUSED, 0),
    "one answer hangs": once(HUNG, 2),
    "one answer is a 401": once(Failure.of_status(401), 1),
    "one answer is HTML": once(b"<html>Bad gateway</html>", 0),
    "a hang ends a reload": until(2, lambda _: b"", until(3, lambda _: HUNG, HEALTHY)),
    "a 503 in a slow start": until(
        8, lambda _: b"", until(9, lambda _: Failure.of_status(503), HEALTHY)
    ),
    "one answer lacks a GPU": once(render_page(GPUS[1:], 0), 3),
    "an XID gauge is set": exporter(changed(overrides=((LAST_XID, 79),))),
    "only some have an XID series": exporter(changed([2], overrides=((LAST_XID, 0),))),
    "only some have NVLink": exporter(
        changed([0, 1], lost_fields={"DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL"})
    ),
    "profiling lags a new job": until(
        2 * INTERVAL, exporter(changed(overrides=((ENGINE_ACTIVE, 0),))), HEALTHY
    ),
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_no_false_alarm(case):
    outcome = run(LOOK_ALIKES[case])
    assert outcome.problems == []
    assert outcome.report.verdict == "ok"
    assert outcome.node.gpus == Counts(8, 8, 8, None)


def frozen_beside_process_series(now):
    return render_page(GPUS, 0) + f"process_cpu_seconds_total {now}\n".encode()


def frozen_beside_exporter_counts(now):
    row = f'DCGM_EXP_XID_ERRORS_COUNT{{gpu="0",UUID="{GPUS[0].uuid}"}} {now}\n'
    return render_page(GPUS, 0) + row.encode()


SWITCHES = b'DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT{nvswitch="0",Hostname="a"} 41\n'
ALL_BLANK = tuple((field, 9223372036854775794) for field in GPUS[0].read(0))
FAULTS = {
    "empty": (lambda _: b"", Code.EXPORTER_EMPTY, None),
    "switches only": (lambda _: SWITCHES, Code.EXPORTER_EMPTY, None),
    "another exporter": (lambda now: f"node_load1 {now}\n".encode(), Code.EXPORTER_EMPTY, None),
    "every value blank": (exporter(changed(overrides=ALL_BLANK)), Code.EXPORTER_EMPTY, None),
    "goes empty": (until(10, HEALTHY, lambda _: b""), Code.EXPORTER_EMPTY, None),
    "refused": (lambda _: REFUSED, Code.EXPORTER_DOWN, None),
    "500": (lambda _: Failure.of_status(500), Code.EXPORTER_DOWN, None),
    "hung": (lambda _: HUNG, Code.EXPORTER_HUNG, None),
    "frozen": (exporter(changed(frozen=True)), Code.EXPORTER_FROZEN, None),
    "frozen, process_* moves": (frozen_beside_process_series, Code.EXPORTER_FROZEN, None),
    "frozen, DCGM_EXP_* moves": (frozen_beside_exporter_counts, Code.EXPORTER_FROZEN, None),
    "frozen, pods change": (
        lambda now: render_page(changed(pods=(f"job-{now}",)), 0),
        Code.EXPORTER_FROZEN,
        None,
    ),
    "frozen with profiling at 0": (
        exporter(changed(frozen=True, overrides=((ENGINE_ACTIVE, 0),))),
        Code.EXPORTER_FROZEN,
        None,
    ),
    "one frozen": (exporter(changed([3], frozen=True)), Code.EXPORTER_FROZEN, 3),
    "one frozen under MIG": (
        exporter(changed([3], frozen=True, mig_instances=7)),
        Code.EXPORTER_FROZEN,
        3,
    ),
    "only its energy is frozen": (
        exporter(changed([3], overrides=((ENERGY, 5),))),
        Code.EXPORTER_FROZEN,
        3,
    ),
    "seven of eight": (exporter(GPUS[:7]), Code.GPU_MISSING, None),
    "one leaves": (until(5, HEALTHY, exporter(GPUS[1:])), Code.GPU_MISSING, 0),
    "one is all blank": (exporter(changed([4], overrides=ALL_BLANK)), Code.GPU_MISSING, 4),
    "a lost field": (exporter(changed([2], lost_fields={GPU_UTIL})), Code.FIELD_MISSING, 2),
    "a lost counter": (exporter(changed([2], lost_fields=NO_ENERGY)), Code.FIELD_MISSING, 2),
    "no utilisation beside MIG": (
        exporter([*changed([0], mig_instances=2)[:7], replace(GPUS[7], lost_fields=NOT_ON_MIG)]),
        Code.FIELD_MISSING,
        7,
    ),
    "a sentinel": (exporter(changed([2], overrides=ALL_BLANK[:1])), Code.FIELD_MISSING, 2),
    "profiling at 0": (
        exporter(changed([6], overrides=((ENGINE_ACTIVE, 0),))),
        Code.VALUE_WRONG,
        6,
    ),
    "remap failed": (
        exporter(changed([7], overrides=((ROW_REMAP_FAILURE, 1),))),
        Code.MEMORY_FAILED,
        7,
    ),
}


@pytest.mark.parametrize("case", FAULTS)
def test_no_false_green(case):
    script, code, index = FAULTS[case]
    outcome = run(script)
    assert outcome.problems == [(code, None if index is None else GPUS[index].uuid)]
    assert outcome.node.state == ("faulty" if code is Code.MEMORY_FAILED else "blind")
    assert outcome.report.verdict == "failing"
    assert "`" in outcome.node.findings[0].remedy


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (Failure.of_status(401), Code.NO_ACCESS),
        (Failure.of_status(404), Code.NOT_METRICS),
        (b"<!DOCTYPE html><h1>Sign in</h1>", Code.NOT_METRICS),
    ],
)
def test_what_cannot_be_seen_is_unknown_and_not_zero(answer, code):
    outcome = run(lambda _: answer)
    assert outcome.problems == [(code, None)]
    assert outcome.node.gpus == Counts(8, None, None, None)
    assert outcome.report.verdict == "unknown"


def test_stillness_without_an_energy_counter_proves_nothing():
    outcome = run(exporter(changed(virtual=True, busy=False)))
    assert (outcome.problems, outcome.notes) == ([], [Code.FRESHNESS_UNKNOWN])
    assert outcome.node.gpus.fresh is None
    assert outcome.report.verdict == "ok"
    assert "fresh" in outcome.report.not_checked


def test_a_filler_of_zero_is_no_counter_but_a_gpu_of_zeros_is_not_monitored():
    fillers = render_page(changed(busy=False, overrides=((ENERGY, 0), (POWER, 0))), 0)
    assert run(lambda _: fillers).notes == [Code.FRESHNESS_UNKNOWN]
    zeros = changed(overrides=tuple((field, 0) for field, _ in ALL_BLANK))
    assert set(run(exporter(zeros)).problems) == {(Code.VALUE_WRONG, it.uuid) for it in zeros}


@pytest.mark.parametrize("field", [GPU_UTIL, ENERGY])
def test_a_field_that_all_gpus_lose_is_missing(field):
    outcome = run(until(1, HEALTHY, exporter(changed(lost_fields={field}))))
    assert {code for code, _ in outcome.problems} == {Code.FIELD_MISSING}
    assert f"has lost {field}" in outcome.node.findings[0].evidence


def test_a_reload_forgives_a_field_but_never_the_energy_counter():
    def after_reload(field):
        less = exporter(changed(lost_fields={field}))
        return run(until(1, HEALTHY, until(3, lambda _: b"", less)))

    assert after_reload(GPU_UTIL).problems == []
    assert after_reload(ENERGY).report.verdict == "failing"


def test_failures_of_two_kinds_in_turn_are_still_found():
    answers = cycle([REFUSED, b""])
    assert run(lambda _: next(answers)).report.verdict == "failing"


def test_answers_that_come_and_go_get_a_note():
    answers = cycle([lambda _: REFUSED, HEALTHY, HEALTHY])
    assert run(lambda now: next(answers)(now)).notes == [Code.EXPORTER_FLAKY]


def test_a_field_that_comes_and_goes_is_no_movement():
    still = changed(virtual=True, busy=False)
    pages = cycle([render_page(still, 0), render_page(still, 0).replace(b"FB_FREE", b"FB_TOTAL")])
    assert run(lambda _: next(pages)).node.gpus.fresh is None


def test_a_counter_that_appears_late_gets_its_own_three_intervals():
    without = exporter(changed(busy=False, lost_fields=NO_ENERGY))
    outcome = run(until(85, without, exporter(changed(busy=False))))
    assert (outcome.problems, outcome.node.gpus.fresh) == ([], 8)


def test_a_blank_does_not_clear_failed_memory():
    failed = exporter(changed([7], overrides=((ROW_REMAP_FAILURE, 1),)))
    outcome = run(until(2, failed, exporter(changed(lost_fields={ROW_REMAP_FAILURE}))))
    assert outcome.problems[0] == (Code.MEMORY_FAILED, GPUS[7].uuid)
    assert run(until(2, failed, lambda _: REFUSED)).node.state == "faulty"


def test_notes_tell_of_an_old_xid_and_a_slow_page():
    marked = exporter(changed([1], overrides=((LAST_XID, 43),)))
    outcome = run(lambda now: Slow(7, marked(now)))
    assert outcome.notes == [Code.XID_SEEN, Code.EXPORTER_SLOW]
    assert outcome.report.verdict == "ok"


def test_the_missing_index_is_named():
    outcome = run(exporter(GPUS[:5] + GPUS[6:]))
    assert "no GPU has index 5" in outcome.node.findings[0].evidence


def test_a_healthy_fleet_ends_once_each_counter_has_moved():
    outcome = run(exporter(GPUS, every=1))
    assert (outcome.took, outcome.scrapes["node-a"]) == (1, 2)
    assert INTERVAL <= run(HEALTHY).took <= 1.25 * INTERVAL


def test_only_suspects_are_sampled_further():
    outcome = run({"good": exporter(gpus_of("good"), every=1), "bad": lambda _: HEALTHY(0)})
    assert outcome.scrapes["good"] == 2
    assert outcome.scrapes["bad"] > 10
    assert outcome.took == pytest.approx(3 * INTERVAL)


def test_answers_that_never_settle_end_undecided():
    lacking = cycle([exporter(changed([index], lost_fields={GPU_UTIL})) for index in (0, 1)])
    outcome = run(lambda now: next(lacking)(now))
    assert outcome.problems == [(Code.UNDECIDED, None)]
    assert outcome.report.verdict == "unknown"


def test_an_audit_that_is_cut_short_is_never_ok():
    outcome = run(lambda _: HEALTHY(0), stop_at=40)
    assert outcome.problems == [(Code.UNDECIDED, None)]
    assert outcome.node.gpus == Counts(8, 8, None, None)


def test_a_load_balancer_is_only_a_sample():
    backends = cycle([HEALTHY, exporter(gpus_of("node-b"))])
    outcome = run(lambda now: next(backends)(now))
    assert outcome.problems == [(Code.SAMPLED_ONLY, None)]
    assert len(outcome.node.devices) == 8


def test_quick_takes_one_sample_but_rides_out_a_reload():
    quick = DetectionConfig(quick=True)
    outcome = run(lambda _: HEALTHY(0), detection=quick)
    assert (outcome.scrapes["node-a"], outcome.report.verdict) == (1, "ok")
    assert outcome.report.not_checked == ("fresh", "scraped")
    assert run(LOOK_ALIKES["empty during a reload"], detection=quick).problems == []
    empty = run(lambda _: b"", detection=quick)
    assert (empty.problems, empty.took) == ([(Code.EXPORTER_EMPTY, None)], 5)


def test_concurrency_is_bounded():
    scripts = {f"n{n}": lambda _: Slow(1, HEALTHY(0)) for n in range(12)}
    assert run(scripts, detection=DetectionConfig(quick=True), concurrency=4).took == 3


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([*FAULTS, "busy", "MIG on half"]), min_size=1, max_size=3),
    st.integers(),
)
def test_the_order_of_lines_and_targets_changes_nothing(cases, seed):
    shuffler = random.Random(seed)

    def shuffled(script):
        def answer(now):
            if not isinstance(page := script(now), bytes):
                return page
            lines = page.splitlines(keepends=True)
            return b"".join(shuffler.sample(lines, len(lines)))

        return answer

    scripts = {
        f"node-{number}": FAULTS[case][0] if case in FAULTS else LOOK_ALIKES[case]
        for number, case in enumerate(cases)
    }
    names = shuffler.sample([*scripts], len(scripts))
    assert run({name: shuffled(scripts[name]) for name in names}).report == run(scripts).report
