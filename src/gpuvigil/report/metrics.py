"""The watch's Prometheus metrics. Only nodes with a problem have series of their own."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuvigil import __version__
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.health.fault_names import status_command
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.inventory import State
from gpuvigil.core.model.ledger import Ledger, Outcome
from gpuvigil.core.model.remediation import Step
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.model.status import NodeStatus
from gpuvigil.core.monitoring.report import Report
from gpuvigil.report.summary import degraded_gpus

_MARK_ACTIONS = (
    "taint",
    "untaint",
    "cordon",
    "uncordon",
    "drain",
    "undrain",
    "quarantine",
    "unquarantine",
)


class Totals:
    """Counts the actions and refusals of this process."""

    def __init__(self) -> None:
        self.actions = Counter[str]()
        self.refusals = Counter[str]()
        self.notifications = Counter[str]()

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
    refusals: Mapping[str, Refusal]
    acts: bool
    sweeps: int
    last_sweep: float | None
    may_act: bool
    now: float
    """The time on the ledger's clock."""
    dropped_lines: int = 0
    nodes: Sequence[NodeStatus] = ()
    runbook_url: str = ""
    flags: Sequence[str] = ()
    """Those of `gpuvigil status`."""
    notify_works: bool = True
    history_works: bool = True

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
        yield from self._checks()
        yield _gauge(
            "node_refused",
            "1 for each failing node on which the watch does not act, with the reason.",
            ["node", "reason"],
            {(name, it.why): 1 for name, it in self.refusals.items()},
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
        yield from self._remediations()
        refusals = {str(why): totals.refusals[why] for why in SkipReason}
        yield _counter("refusals", "Decisions not to act on a node.", "reason", refusals)
        yield from self._for_alert_texts()
        sent = {outcome: totals.notifications[outcome] for outcome in ("sent", "failed")}
        yield _counter("notifications", "Tries to send a notification.", "outcome", sent)
        yield CounterMetricFamily("gpuvigil_sweeps", "Completed sweeps.", self.sweeps)
        yield CounterMetricFamily(
            "gpuvigil_dropped_lines", "Events and log lines that nobody read.", self.dropped_lines
        )
        for name, about, value in (
            ("repairs_in_progress", "Open attempts in the ledger.", len(self.ledger.open_attempts)),
            ("ledger_ok", "Whether the ledger can be read and written.", self.ledger_works),
            ("notify_ok", "0 while a --notify URL does not take messages.", self.notify_works),
            ("history_ok", "0 while the history cannot be stored.", self.history_works),
            ("may_act", "Whether this replica has --repair or --quarantine.", self.may_act),
            ("acting", "Whether this replica may act and is the leader.", self.acts),
            (
                "last_sweep_timestamp_seconds",
                "When the last completed sweep ended.",
                self.last_sweep,
            ),
            (
                "snapshot_timestamp_seconds",
                "When these values were taken.",
                report.time.timestamp(),
            ),
        ):
            yield GaugeMetricFamily(f"gpuvigil_{name}", about, value or 0)

    def _remediations(self) -> Iterator[Metric]:
        current = self.ledger.current_remediations()
        steps = Counter(it.step for it in current.values())
        yield _gauge(
            "remediations",
            "Nodes in quarantine whose remediation is at each step.",
            ["step"],
            {(step,): steps[step] for step in Step},
        )
        yield _gauge(
            "node_remediation",
            "1 for each node in quarantine that has a remediation, with its step.",
            ["node", "step", "waits_for"],
            {(name, it.step, it.wait.what): 1 for name, it in current.items()},
        )
        entered = {str(step): self.totals.actions[step] for step in Step}
        yield _counter(
            "remediation_steps", "Steps that remediations have entered.", "step", entered
        )

    def _checks(self) -> Iterator[Metric]:
        nodes = self.report.nodes
        found = [(node.name, it) for node in nodes for it in node.checks.found]
        counts = Counter(it[1:] for it in {(name, it.check, it.severity) for name, it in found})
        shown = [it for it in Severity if it is not Severity.OFF]
        yield _gauge(
            "checks",
            "Nodes on which each check finds something, by severity.",
            ["check", "severity"],
            {it: counts[it] for it in (*product(CHECKS, shown), *counts)},
        )
        skipped = Counter(name for node in nodes for name in node.checks.skipped)
        yield _gauge(
            "checks_skipped",
            "Nodes on which each check could not be judged.",
            ["check"],
            {(name,): skipped[name] for name in CHECKS},
        )
        yield _gauge(
            "node_check",
            "1 for each degraded or failed check of a GPU or a port, with its fix.",
            ["node", "check", "severity", "part", "UUID", "fix"],
            {
                (name, it.check, it.severity, it.part, it.gpu or "", it.fix): 1
                for name, it in found
                if it.severity is not Severity.NOTE
            },
        )
        yield GaugeMetricFamily(
            "gpuvigil_gpus_degraded", "GPUs with a degraded check.", degraded_gpus(self.report)
        )

    def _for_alert_texts(self) -> Iterator[Metric]:
        yield _gauge(
            "info",
            "The version, and the address of the runbook.",
            ["version", "runbook_url"],
            {(__version__, self.runbook_url): 1},
        )
        yield _gauge(
            "node_info",
            "For each node with a problem, its host name and the command that shows its status.",
            ["node", "host", "command"],
            {
                (it.name, it.host or it.name, status_command(it.name, self.flags)): 1
                for it in self.nodes
            },
        )
        faults = ((node, it) for node in self.nodes for it in node.faults if not it.released)
        yield _gauge(
            "gpu_fault",
            "1 for each GPU fault, with its fix.",
            ["node", "gpu", "UUID", "code", "xid", "check", "fix"],
            {
                (
                    node.name,
                    str(it.fault.gpu_name) if it.fault.device_key else "all GPUs",
                    it.fault.gpu,
                    it.fault.code,
                    "" if it.fault.xid is None else str(it.fault.xid),
                    it.fault.check,
                    it.fix if it.healthy_since is None else "nothing, since it has recovered",
                ): 1
                for node, it in faults
            },
        )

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
