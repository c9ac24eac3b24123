"""The metric behind the alert on a failed repair."""

import pytest

from gpuvigil.core.model.ledger import DAY, Actor, Attempt, Ledger, Outcome
from gpuvigil.report.metrics import Totals, WatchMetrics
from tests.support.reports import mixed_report

FAILED = {"outcome": Outcome.FAILED}


@pytest.mark.parametrize(
    ("endings", "age", "value"),
    [
        ([], 60, 0),
        ([FAILED], 60, 1),
        ([FAILED, {}], 60, 1),
        ([FAILED, {"outcome": Outcome.REPAIRED}], 60, 0),
        ([FAILED | {"recovered": True}], 60, 0),
        ([FAILED], 2 * DAY, 0),
    ],
)
def test_a_blind_node_shows_how_its_last_repair_ended(endings, age, value):
    report = mixed_report()
    then = report.time.timestamp() - age
    attempts = tuple(
        Attempt(node, Actor.WATCH, "exporter-frozen", "", then, (), then, **ending)
        for node in ("frozen", "ok-0")
        for ending in endings
    )
    ledger = Ledger(attempts=attempts)
    families = WatchMetrics(
        report, Totals(), ledger, True, {}, True, 1, 0, True, then + age
    ).collect()
    (family,) = (it for it in families if it.name == "gpuvigil_node_repair_failed")
    values = {it.labels["node"]: it.value for it in family.samples}
    assert (values["frozen"], values["gappy"], "ok-0" in values) == (value, 0, False)
