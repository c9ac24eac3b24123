"""Runs each check's table, and tests what holds for all checks."""

from dataclasses import replace
from importlib import import_module

import pytest

from gpuvigil.core.checks.registry import CHECKS, SIGNALS
from tests.support.checks import QUIET, SKIPPED, Checked, State

TABLES = {
    name: import_module(f"tests.core.checks.tables.{name.replace('-', '_')}").CASES
    for name in CHECKS
}


def each(keep=lambda _: True):
    cases = (
        pytest.param(name, it, id=f"{name}: {it.title}")
        for name, table in TABLES.items()
        for it in table
        if keep(it)
    )
    return pytest.mark.parametrize(("check", "case"), [*cases])


def found(judgement, check):
    return [it for it in judgement.found if it.check == check]


@each()
def test_the_table(check, case):
    judgement = Checked().beside(case.like).run(*case.states)
    results = found(judgement, check)
    if case.expected in (QUIET, SKIPPED):
        assert (results, check in judgement.skipped) == ([], case.expected == SKIPPED)
    else:
        assert len(results) == case.results
        assert case.expected in results[0].evidence
        assert results[0].severity == (case.severity or CHECKS[check].severity)


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_has_a_failure_and_a_false_alarm(check):
    assert {it.fails for it in TABLES[check]} == {True, False}


def test_a_healthy_node_passes_all_checks():
    judgement = Checked().beside([State()] * 2).run(State())
    assert (judgement.found, judgement.skipped) == ((), ())
    assert judgement.passed.keys() == CHECKS.keys()


def blank(state):
    """Each way in which a node can have no data."""
    no_versions = {"sample": {"driver": "", "vbios": ""}, "minutes": 12}
    return [
        replace(state.without(*SIGNALS), **no_versions),
        State(answering=0, each_port=None, **no_versions),
        State(answering=0, each_port=None, reboot=True, **no_versions),
    ]


@each(lambda it: it.fails)
def test_missing_data_does_not_clear_a_failure(check, case):
    checked = Checked().beside(case.like)
    before = [it.result for it in found(checked.run(*case.states), check)]
    for state in blank(case.states[-1]):
        judgement = checked.run(state)
        assert [it.result for it in found(judgement, check)] == before
        assert not any(judgement.has_ended(it.id) for it in before)

    last = case.states[-1]
    healthy = {
        name: 0
        for name in (*last.one, *last.each)
        if name.endswith(("_FLAG", "PENDING", "BE", "EVENTS", "fatal"))
    }
    cured = State(each=healthy, gpus=last.gpus, model=last.model, minutes=75)
    judgement = checked.run(cured)
    assert found(judgement, check) == []
    assert all(judgement.has_ended(it.id) for it in before)


@pytest.mark.parametrize("check", CHECKS)
def test_missing_data_does_not_fail_a_check(check):
    signals = (*CHECKS[check].needs, *CHECKS[check].uses)
    checked = Checked().beside([State()] * 3)
    for state in (
        *(State().without(it) for it in signals),
        State().without(*signals),
        *blank(State()),
    ):
        assert checked.run(State(), state).found == ()
    assert checked.checks.judgement.skipped == tuple(CHECKS)
