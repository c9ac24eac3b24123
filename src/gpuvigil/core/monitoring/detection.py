"""The thresholds for findings: how often and for how long a symptom must be seen."""

from msgspec import Struct

from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.inventory import Exporter, Node

DEFAULT_COLLECT_INTERVAL = 30.0
DEFAULT_GRACE = 120.0
# dcgm-exporter 3.x has two caches, so healthy values can repeat for two intervals.
STILL_INTERVALS = 3


class FailureThreshold(Struct, frozen=True):
    """A symptom becomes a finding once it was seen this often in a row, over this long."""

    tries: int
    seconds: float


class DetectionConfig(Struct, frozen=True):
    collect_interval: float | None = None
    """Given by the user. It overrides each exporter's own setting."""
    timeout: float = 10.0
    quick: bool = False
    settle_time: float = 5.0
    """How long a short failure may last. A reload empties the page for up to 3 s."""
    grace: float = DEFAULT_GRACE
    """A container that is younger than this is starting, and not broken."""
    memory_ceiling: float | None = None
    check_times: CheckTimes = CheckTimes()

    def interval(self, node: Node) -> float:
        observed = node.source.observed_interval if isinstance(node.source, Exporter) else 0.0
        return max(self.stated_interval(node), observed)

    def stated_interval(self, node: Node) -> float:
        own = node.source.collect_interval if isinstance(node.source, Exporter) else None
        return self.collect_interval or own or DEFAULT_COLLECT_INTERVAL

    def frozen_after(self, node: Node) -> float:
        return STILL_INTERVALS * self.interval(node)

    def watches(self, node: Node) -> bool:
        """Return whether the node is scraped several times, which a freshness check needs."""
        return isinstance(node.source, Exporter) and not self.quick

    def threshold(self, code: Code, node: Node) -> FailureThreshold:
        if not isinstance(node.source, Exporter):
            return FailureThreshold(1, 0)
        if code.kind is Kind.SIGHT and code is not Code.COUNT_SUSPECT:
            return FailureThreshold(2, 0)
        if code is Code.VALUE_WRONG and not self.quick:
            return FailureThreshold(3, self.frozen_after(node))
        if self.quick or code in (Code.EXPORTER_DOWN, Code.EXPORTER_HUNG, Code.PAGE_REJECTED):
            return FailureThreshold(3, self.settle_time)
        # A new exporter can lack GPUs or fields until it has collected once.
        return FailureThreshold(3, max(self.settle_time, self.interval(node)))
