import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuvigil.core.checks import signals as s
from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.checks.tracker import CheckMemory, CheckTracker
from gpuvigil.core.model.check_report import CheckReport, CheckResult, PartName, Severity
from gpuvigil.core.model.scrape import GPU_UTIL
from tests.core.checks.test_tables import TABLES
from tests.support.checks import DOWN, Checked, State, links

STATES = [
    state for table in TABLES.values() for it in table for state in it.states if state.minutes < 15
]


def names(judgement):
    return sorted({it.check for it in judgement.found})


class _Everything(CheckTracker):
    def note(self, sample, off=()):
        self.run_all_again()
        super().note(sample, off)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(STATES), min_size=1, max_size=5))
def test_skipping_checks_whose_signals_are_the_same_changes_no_result(states):
    quick, thorough = Checked(), Checked()
    thorough.tracker = _Everything(CheckTimes())
    for state in states:
        assert quick.run(state) == thorough.run(state)


def test_a_check_with_a_bug_is_skipped_and_stops_no_other():
    def broken(*_):
        raise ZeroDivisionError

    checks = {**CHECKS, "ecc-storm": replace(CHECKS["ecc-storm"], evaluate=broken)}
    tracker = CheckTracker(CheckTimes(), checks=checks)
    tracker.note(Checked()._sample(State({s.REMAP_PENDING: 1}), 0))
    assert [it.check for it in tracker.report.results] == ["reset-pending"]
    assert ("ecc-storm" in tracker.report.judged, [*tracker.errors]) == (False, ["ecc-storm"])


def test_it_goes_on_from_its_stored_memory_after_each_sample():
    checked = Checked()
    for state in [State(minutes=0.5)] + [State(links(4), port=DOWN, minutes=0.5)] * 3:
        stored = msgspec.json.encode(checked.tracker.memory)
        checked.tracker = CheckTracker(CheckTimes(), msgspec.json.decode(stored, type=CheckMemory))
        judgement = checked.run(state)
    assert names(judgement) == ["nic-down", "nvlink-down"]


def test_the_policy_changes_a_severity_but_a_note_stays_a_note():
    severities = {
        "pcie-width": Severity.FAILED,
        "reset-pending": Severity.OFF,
        "fabric": Severity.DEGRADED,
    }
    state = State({s.PCIE_WIDTH: 8, s.REMAP_PENDING: 1, s.FABRIC_STATUS: 2})
    judgement = Checked(severities=severities).run(state)
    assert {it.check: it.severity for it in judgement.found} == {
        "pcie-width": "failed",
        "fabric": "note",
    }
    assert "reset-pending" not in judgement.skipped


def test_a_newer_agents_check_is_shown_and_never_acted_on():
    checked = Checked()
    checked.tracker.note = lambda _: None
    results = (
        CheckResult("c2c-down", "failed", PartName(), "down"),
        CheckResult("fabric", "fatal", PartName(), "new"),
    )
    checked.tracker.report = CheckReport(results)
    found = checked.run(State()).found
    assert [(it.check, it.severity, it.may_quarantine) for it in found] == [
        ("c2c-down", "degraded", False),
        ("fabric", "note", False),
    ]


def test_an_accepted_state_is_quiet_until_it_gets_worse_or_has_passed():
    checked, slow = Checked(), State(port={s.PORT_RATE: 200})
    assert names(checked.run(State(), slow)) == ["nic-down"]
    checked.checks.acknowledge(checked.now)
    assert names(checked.run(slow, State(port=DOWN, minutes=0.5), slow)) == []
    assert names(checked.run(*[slow] * 6, State(port=DOWN))) == ["nic-down"]
    assert (names(checked.run(State())), checked.checks.accepted) == ([], ())
    assert names(checked.run(slow)) == ["nic-down"]


def test_a_release_accepts_nothing_that_came_later_and_no_hot_gpu():
    checked = Checked()
    checked.run(State(), State(port=DOWN))
    checked.checks.acknowledge(checked.now - 100)
    assert names(checked.run(State({s.REMAP_PENDING: 1, GPU_UTIL: 0}, port=DOWN))) == [
        "nic-down",
        "reset-pending",
    ]
    checked.checks.acknowledge(checked.now)
    assert names(checked.run(State({s.REMAP_PENDING: 1}, port=DOWN))) == ["reset-pending"]


def test_what_was_accepted_beside_like_nodes_is_kept_while_they_are_unknown():
    narrow = State(each={s.PCIE_WIDTH: 8})
    first = Checked().beside([State()] * 3)
    first.run(narrow)
    first.checks.acknowledge(first.now)
    restarted = Checked()
    restarted.checks.adopt(first.checks.accepted)
    restarted.run(narrow)
    assert restarted.checks.accepted == first.checks.accepted != ()
    assert names(restarted.beside([State()] * 3).run(narrow)) == []


@pytest.mark.parametrize(
    ("broken", "later"),
    [
        (State(links(3)), State(links(3), reboot=True, minutes=8)),
        (State(links(3)), State(links(3), each={s.NVLINKS_UP: None, s.NVLINKS_DOWN: None})),
        (State(links(3)), State(links(3) | {s.NVLINKS_DOWN: 0})),
        (State({s.PCIE_WIDTH: 8}), State({s.PCIE_WIDTH: 8}, each={s.PCIE_WIDTH: None})),
        (
            State({s.ECC_CORRECTED: 2e6}),
            State({s.ECC_CORRECTED: 2e6}, each={s.ECC_CORRECTED: None}),
        ),
        (State(each={s.PCIE_WIDTH: 8}), State(each={s.PCIE_WIDTH: None}, reboot=True)),
    ],
)
def test_what_a_comparison_found_stays_while_it_cannot_be_made(broken, later):
    checked = Checked().beside([State()] * 3 * bool(broken.each))
    results = [it.result for it in checked.run(broken).found]
    judgement = checked.run(later)
    assert [it.result for it in judgement.found] == results != []
    assert not judgement.has_ended(results[0].id)


def test_one_other_broken_node_does_not_hide_a_link():
    assert names(Checked().beside([State(links(4)), State()]).run(State(links(8)))) == [
        "nvlink-down"
    ]


def test_the_fabric_gets_its_grace_again_after_a_driver_load():
    checked, starting = Checked(), {s.FABRIC_STATUS: 2}
    checked.run(State(starting, minutes=9))
    severities = [
        checked.run(State(starting, sample={"load": "2"}, minutes=6)).found[0].severity
        for _ in "12"
    ]
    assert severities == ["note", "failed"]


def test_a_note_ends_a_failure_of_the_fabric():
    checked = Checked()
    (failed,) = checked.run(State({s.FABRIC_STATUS: 4})).found
    assert not checked.run(State({s.FABRIC_STATUS: 2}, reboot=True)).has_ended(failed.result.id)
    assert checked.run(State({s.FABRIC_HEALTH: 0xA9})).has_ended(failed.result.id)


def test_a_gpu_that_does_not_answer_is_not_judged():
    assert "ecc-uncorrectable" in Checked().run(State(answering=3)).skipped
