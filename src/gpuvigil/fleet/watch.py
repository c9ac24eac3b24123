"""Connects the parts of a watch that only read: they check every node, again and again."""

from collections.abc import Callable

from gpuvigil.config.fleet import Config
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.events import Emit
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.collector import Collector
from gpuvigil.fleet.ledger_sync import LedgerSync
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.fleet.reporter import Reporter
from gpuvigil.fleet.scheduler import Scheduler


class Watch:
    """`clock` is the ledger's clock. All waiting goes by the event loop's clock."""

    def __init__(
        self,
        platform: Restarter,
        config: Config,
        emit: Emit,
        clock: Callable[[], float],
        query_coverage: CoverageQuery | None = None,
    ) -> None:
        self.nodes = FleetNodes(platform, config, emit, clock)
        self.collector = Collector(platform, self.nodes, config.scrape.concurrency)
        self.ledger_sync = LedgerSync(platform, self.nodes, clock)
        self.reporter = Reporter(self.nodes, self.ledger_sync, config.requirements)
        self.scheduler = Scheduler(
            platform, self.nodes, self.collector, config, self.reporter.announce, query_coverage
        )
