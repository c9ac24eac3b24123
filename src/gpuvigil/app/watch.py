"""A whole watch, put together: what looks, what acts and what is served."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from gpuvigil.app.output import dropped_lines
from gpuvigil.app.site import Site
from gpuvigil.controllers.quarantine import Quarantiner
from gpuvigil.controllers.repair import Repairer
from gpuvigil.controllers.repair_runner import Attempts
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.events import Emit, Event, Happening
from gpuvigil.core.model.inventory import narrowed
from gpuvigil.core.monitoring.detection import Policy
from gpuvigil.core.remediation.budget import Budget
from gpuvigil.core.remediation.quarantine import Terms
from gpuvigil.core.remediation.repair_steps import Pace
from gpuvigil.fleet.audit import Storage
from gpuvigil.fleet.watch import Settings, Watch
from gpuvigil.formats.address import spelled_address
from gpuvigil.node import sockets
from gpuvigil.platforms.kubernetes.actions.condition_publisher import Outlooks
from gpuvigil.report.metrics import Readings, Totals
from gpuvigil.report.server import watch_server
from gpuvigil.storage.ledger_client import Keeper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orders:
    policy: Policy
    settings: Settings
    pace: Pace
    terms: Terms
    budget: Budget
    repair: bool


class Sentry:
    """It quarantines if the site has a marker."""

    def __init__(
        self,
        platform: Restarter,
        site: Site,
        orders: Orders,
        tell: Emit,
        storage: Storage | None = None,
    ) -> None:
        assert site.lead
        self._site, self._lead, self._tell = site, site.lead, tell
        self._settings = orders.settings
        self._may_act = orders.repair or site.marker is not None
        self._totals, self._keeper = Totals(), Keeper(site.store)
        self._sight = Watch(
            platform, orders.policy, orders.settings, self._emit, self._keeper.clock, storage
        )
        attempts = Attempts(self._sight, platform, self._keeper, self._emit, orders.pace)
        self._repairer = Repairer(attempts, orders.budget, site.lead if orders.repair else None)
        acting = (site.marker, site.lead) if site.marker else None
        self._quarantiner = Quarantiner(self._sight, self._keeper, self._emit, orders.terms, acting)

    async def run(self, listen: tuple[str | None, int] | None = None) -> None:
        sight, interval = self._sight, self._settings.interval
        async with AsyncExitStack() as listening, asyncio.TaskGroup() as tasks:
            for loop in self._site.loops:
                tasks.create_task(loop())
            if listen:
                listener = listening.enter_context(sockets.listen(*listen))
                server = watch_server(self.readings, lambda: sight.is_alive, interval)
                tasks.create_task(server.run(listener))
                port = listener.getsockname()[1]
                log.info("serving on http://%s", spelled_address(listen[0], port))
            # The repairer says what is wrong with the ledger, once it runs.
            with suppress(PlatformError):
                sight.adopt(await self._keeper.read())
            narrowed(await sight.take_inventory(), self._settings.only)
            if self._may_act:
                tasks.create_task(self._lead.keep())
            if self._site.notices:
                tasks.create_task(self._site.notices.run(self._outlooks, self._is_off, interval))
            tasks.create_task(self._repairer.run(interval))
            tasks.create_task(self._quarantiner.run(interval))
            await sight.run()

    def readings(self) -> Readings:
        return Readings(
            self._sight.report(),
            self._totals,
            self._keeper.ledger,
            self._repairer.ledger_trouble is None,
            self._repairer.refusals | self._quarantiner.refusals,
            self._lead.held,
            self._sight.sweeps,
            self._sight.last_sweep,
            self._may_act,
            self._keeper.clock(),
            dropped_lines(),
        )

    def _emit(self, event: Event) -> None:
        self._tell(event)
        self._totals.count(event)
        # Of several replicas, one speaks.
        speaks = self._lead.held or not self._may_act or event.event is Happening.ACTED
        if self._site.node_events and speaks:
            self._site.node_events.add(event)

    def _outlooks(self) -> Outlooks | None:
        return self._sight.dockets.outlooks() if self._lead.held else None

    def _is_off(self) -> bool:
        return bool(self._keeper.switched_off)
