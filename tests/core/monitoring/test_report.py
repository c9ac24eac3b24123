import pytest

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Node, State, Unavailability
from gpuvigil.core.model.scrape import Failure
from gpuvigil.core.monitoring.report import AuditRequirements, Counts
from gpuvigil.sim.gpu import gpus_of
from tests.support.virtual import exporter, run

A, B = exporter(gpus_of("a")), exporter(gpus_of("b"))


def absent(state):
    return [Node("z", expected=8, unavailable=Unavailability(state, "a reason"))]


@pytest.mark.parametrize(
    ("expected", "verdict", "code"),
    [(8, "failing", Code.GPU_MISSING), (None, "unknown", Code.SAMPLED_ONLY)],
)
def test_two_targets_with_the_same_gpus_count_once(expected, verdict, code):
    report = run({"a": A, "b": A}, expected).report
    assert (report.verdict, report.gpus.exported, report.gpus.fresh) == (verdict, 8, 8)
    first, second = report.nodes
    assert (first.state, first.findings[0].code) == ("unknown", Code.SAMPLED_ONLY)
    assert second.findings[0].code == code
    assert "same 8 GPUs as a" in second.findings[0].evidence


def test_a_surplus_on_one_node_hides_no_shortfall_on_another():
    report = run({"a": exporter(gpus_of("a", 9)), "b": exporter(gpus_of("b", 7))}).report
    assert (report.verdict, report.gpus.exported) == ("failing", 16)


def test_without_a_count_the_report_says_so():
    report = run({"a": A}, expected=None).report
    assert (report.verdict, report.not_checked) == ("ok", ("counted", "scraped"))
    assert report.gpus == Counts(None, 8, 8, None)
    assert [finding.code for finding in report.nodes[0].findings] == [Code.COUNT_UNKNOWN]


def test_expect_total_counts_the_fleet():
    met = run({"a": A, "b": B}, None, requirements=AuditRequirements(16)).report
    assert (met.verdict, met.not_checked, met.nodes[0].findings) == ("ok", ("scraped",), ())
    short = run({"a": A, "b": B}, None, requirements=AuditRequirements(24)).report
    assert (short.verdict, short.gpus.expected) == ("failing", 24)
    assert [finding.code for finding in short.findings] == [Code.GPU_MISSING]


def test_an_interrupted_audit_claims_no_shortfall():
    assert (
        run({"a": lambda _: b""}, requirements=AuditRequirements(8), stop_at=2).report.verdict
        == "unknown"
    )


def test_what_cannot_be_seen_is_no_shortfall_unless_it_could_not_fill_it():
    fleet = {"a": A, "b": lambda _: Failure.of_status(401)}
    assert run(fleet, requirements=AuditRequirements(16)).report.verdict == "unknown"
    assert run(fleet, requirements=AuditRequirements(17)).report.verdict == "failing"


def test_a_known_failure_outranks_what_cannot_be_seen():
    report = run({"a": lambda _: b"", "b": lambda _: Failure.of_status(403)}).report
    assert report.verdict == "failing"
    assert report.gpus == Counts(16, 0, 0, None)


@pytest.mark.parametrize(
    ("state", "verdict", "expected"),
    [(State.EXCLUDED, "ok", 8), (State.DOWN, "unknown", 16), (State.PAUSED, "unknown", 16)],
)
def test_absent_nodes(state, verdict, expected):
    report = run({"a": A}, nodes=absent(state)).report
    assert (report.verdict, report.gpus) == (verdict, Counts(expected, 8, 8, None))
    assert (report.nodes[1].state, report.nodes[1].reason) == (state, "a reason")


@pytest.mark.parametrize("nodes", [[], absent(State.EXCLUDED), absent(State.DOWN)])
def test_ok_needs_at_least_one_gpu(nodes):
    assert run({}, nodes=nodes).report.verdict == "unknown"


def test_strict_fails_what_was_not_checked_but_hides_no_failure():
    assert run(A, requirements=AuditRequirements(strict=True)).report.verdict == "unknown"
    assert (
        run(lambda _: b"", requirements=AuditRequirements(strict=True)).report.verdict == "failing"
    )


def test_nodes_are_in_natural_order():
    report = run({name: exporter(gpus_of(name, 1)) for name in ("n10", "n9", "m")}, 1).report
    assert [node.name for node in report.nodes] == ["m", "n9", "n10"]
