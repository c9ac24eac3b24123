"""A whole watch, put together: what looks, what acts and what is served."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from gpuvigil.app.output import dropped_lines
from gpuvigil.app.site import Site
from gpuvigil.controllers.quarantine import QuarantineController
from gpuvigil.controllers.repair import RepairController
from gpuvigil.controllers.repair_runner import RepairRunner
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.events import Emit, Event, EventType
from gpuvigil.core.model.inventory import narrowed
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.remediation.budget import Budget
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.core.remediation.repair_steps import RepairTimeouts
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.watch import Settings, Watch
from gpuvigil.formats.address import spelled_address
from gpuvigil.node import sockets
from gpuvigil.platforms.kubernetes.actions.condition_publisher import NodeConditions
from gpuvigil.report.metrics import Totals, WatchMetrics
from gpuvigil.report.server import watch_server
from gpuvigil.storage.ledger_client import LedgerClient

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orders:
    detection: DetectionConfig
    settings: Settings
    timeouts: RepairTimeouts
    config: QuarantineConfig
    budget: Budget
    repair: bool


class WatchApp:
    """It quarantines if the site has a marker."""

    def __init__(
        self,
        platform: Restarter,
        site: Site,
        orders: Orders,
        tell: Emit,
        query_coverage: CoverageQuery | None = None,
    ) -> None:
        assert site.leader
        self._site, self._leader, self._tell = site, site.leader, tell
        self._settings = orders.settings
        self._may_act = orders.repair or site.isolator is not None
        self._totals, self._ledger_client = Totals(), LedgerClient(site.store)
        self._view = Watch(
            platform,
            orders.detection,
            orders.settings,
            self._emit,
            self._ledger_client.clock,
            query_coverage,
        )
        runner = RepairRunner(
            self._view, platform, self._ledger_client, self._emit, orders.timeouts
        )
        self._repairer = RepairController(
            runner, orders.budget, site.leader if orders.repair else None
        )
        acting = (site.isolator, site.leader) if site.isolator else None
        self._quarantiner = QuarantineController(
            self._view, self._ledger_client, self._emit, orders.config, acting
        )

    async def run(self, listen: tuple[str | None, int] | None = None) -> None:
        view, interval = self._view, self._settings.interval
        async with AsyncExitStack() as listening, asyncio.TaskGroup() as tasks:
            for loop in self._site.loops:
                tasks.create_task(loop())
            if listen:
                listener = listening.enter_context(sockets.listen(*listen))
                server = watch_server(self.readings, lambda: view.is_alive, interval)
                tasks.create_task(server.run(listener))
                port = listener.getsockname()[1]
                log.info("serving on http://%s", spelled_address(listen[0], port))
            # The repairer says what is wrong with the ledger, once it runs.
            with suppress(PlatformError):
                view.adopt(await self._ledger_client.read())
            narrowed(await view.take_inventory(), self._settings.only)
            if self._may_act:
                tasks.create_task(self._leader.keep())
            if self._site.publisher:
                tasks.create_task(
                    self._site.publisher.run(self._node_conditions, self._is_off, interval)
                )
            tasks.create_task(self._repairer.run(interval))
            tasks.create_task(self._quarantiner.run(interval))
            await view.run()

    def readings(self) -> WatchMetrics:
        return WatchMetrics(
            self._view.report(),
            self._totals,
            self._ledger_client.ledger,
            self._repairer.ledger_trouble is None,
            self._repairer.refusals | self._quarantiner.refusals,
            self._leader.held,
            self._view.sweeps,
            self._view.last_sweep,
            self._may_act,
            self._ledger_client.clock(),
            dropped_lines(),
        )

    def _emit(self, event: Event) -> None:
        self._tell(event)
        self._totals.count(event)
        # Of several replicas, one speaks.
        speaks = self._leader.held or not self._may_act or event.event is EventType.ACTED
        if self._site.node_events and speaks:
            self._site.node_events.add(event)

    def _node_conditions(self) -> NodeConditions | None:
        return self._view.fleet_faults.node_conditions() if self._leader.held else None

    def _is_off(self) -> bool:
        return bool(self._ledger_client.switched_off)
