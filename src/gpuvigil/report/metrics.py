"""The watch's Prometheus metrics. No label contains a UUID, a pod or free text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.inventory import State
from gpuvigil.core.model.ledger import Ledger, Outcome
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.core.monitoring.report import Report

_MARK_ACTIONS = ("taint", "untaint", "cordon", "uncordon", "drain", "undrain")


class Totals:
    """Counts the actions and refusals of this process."""

    def __init__(self) -> None:
        self.actions = Counter[str]()
        self.refusals = Counter[str]()

    def count(self, event: Event) -> None:
        if event.event is EventType.ACTED and event.action:
            self.actions[event.action] += 1
        elif event.reason:
            self.refusals[event.reason] += 1


@dataclass(frozen=True)
class WatchMetrics:
    """A collector for prometheus-client."""

    report: Report
    totals: Totals
    ledger: Ledger
    ledger_works: bool
    refusals: Mapping[str, SkipReason]
    acts: bool
    sweeps: int
    last_sweep: float | None
    may_act: bool
    now: float
    """The time on the ledger's clock."""
    dropped_lines: int = 0

    def collect(self) -> Iterator[Metric]:
        report, totals = self.report, self.totals
        states = Counter(node.state for node in report.nodes)
        standing = {(node.name, it.code) for node in report.nodes for it in node.findings}
        standing |= {("", finding.code) for finding in report.findings}
        codes = Counter(code for _, code in standing)
        links: dict[tuple[str, ...], float] = {
            (link,): count for link, count in asdict(report.gpus).items() if count is not None
        }
        yield _gauge(
            "gpus",
            "GPUs that are expected, exported, fresh and scraped. Absent if unknown.",
            ["link"],
            links,
        )
        yield _gauge(
            "nodes", "Nodes in each state.", ["state"], {(it,): states[it] for it in State}
        )
        yield _gauge(
            "findings",
            "Nodes with each finding.",
            ["code", "kind"],
            {(code, code.kind): codes[code] for code in Code},
        )
        yield _gauge(
            "node_finding",
            "1 for each current finding, except notes. The node is empty for the whole fleet.",
            ["node", "code", "kind"],
            {(node, code, code.kind): 1 for node, code in standing if code.kind is not Kind.NOTE},
        )
        yield _gauge(
            "node_refused",
            "1 for each failing node on which the watch does not act, with the reason.",
            ["node", "reason"],
            dict.fromkeys(self.refusals.items(), 1),
        )
        blind = (node.name for node in report.nodes if node.state is State.BLIND)
        yield _gauge(
            "node_repair_failed",
            "For each blind node, 1 if its last repair within a day failed.",
            ["node"],
            {(name,): self._repair_failed(name) for name in blind},
        )
        restarts = {role: totals.actions[f"restart-{role}"] for role in ("hostengine", "exporter")}
        yield _counter("restarts", "Restarts carried out.", "component", restarts)
        outcomes = {str(outcome): totals.actions[outcome] for outcome in Outcome}
        yield _counter("repairs", "Repair attempts that ended.", "outcome", outcomes)
        marks = {action: totals.actions[action] for action in _MARK_ACTIONS}
        yield _counter(
            "marks", "Taints, cordons and drains that were placed or removed.", "action", marks
        )
        yield _gauge(
            "node_quarantined",
            "GPUs in quarantine, for each node that has any.",
            ["node"],
            {(name,): len(it.faults) for name, it in self.ledger.quarantines.items()},
        )
        refusals = {str(why): totals.refusals[why] for why in SkipReason}
        yield _counter("refusals", "Decisions not to act on a node.", "reason", refusals)
        yield CounterMetricFamily("gpuvigil_sweeps", "Completed sweeps.", self.sweeps)
        yield CounterMetricFamily(
            "gpuvigil_dropped_lines", "Events and log lines that nobody read.", self.dropped_lines
        )
        for name, about, value in (
            ("repairs_in_progress", "Open attempts in the ledger.", len(self.ledger.open_attempts)),
            ("ledger_ok", "Whether the ledger can be read and written.", self.ledger_works),
            ("may_act", "Whether this replica has --repair or --quarantine.", self.may_act),
            ("acting", "Whether this replica may act and is the leader.", self.acts),
            (
                "last_sweep_timestamp_seconds",
                "When the last completed sweep ended.",
                self.last_sweep,
            ),
        ):
            yield GaugeMetricFamily(f"gpuvigil_{name}", about, value or 0)

    def _repair_failed(self, node: str) -> bool:
        attempts = self.ledger.attempts_on(node, self.now)
        return next((it.failure_stands for it in reversed(attempts) if it.outcome), False)


def _gauge(
    name: str, about: str, labels: list[str], values: Mapping[tuple[str, ...], float]
) -> Metric:
    family = GaugeMetricFamily(f"gpuvigil_{name}", about, labels=labels)
    for key, value in sorted(values.items()):
        family.add_metric(key, value)
    return family


def _counter(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"gpuvigil_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
