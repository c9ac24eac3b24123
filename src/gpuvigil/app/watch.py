"""Joins the parts of a watch: the checks, the controllers and the web server."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress

from gpuvigil.app.output import dropped_lines
from gpuvigil.config.fleet import Config
from gpuvigil.controllers.quarantine import QuarantineController
from gpuvigil.controllers.repair import RepairController
from gpuvigil.controllers.repair_runner import RepairRunner
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.node_condition import NodeConditions
from gpuvigil.core.model.events import Emit, Event, EventType
from gpuvigil.core.model.inventory import narrowed
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.watch import Watch
from gpuvigil.formats.address import spelled_address
from gpuvigil.node import sockets
from gpuvigil.platforms.backend import Backend
from gpuvigil.report.metrics import Totals, WatchMetrics
from gpuvigil.report.server import watch_server
from gpuvigil.storage.ledger_client import LedgerClient

log = logging.getLogger(__name__)


class WatchApp:
    """It quarantines only if the backend has an isolator."""

    def __init__(
        self,
        backend: Backend,
        config: Config,
        on_event: Emit,
        query_coverage: CoverageQuery | None = None,
    ) -> None:
        platform, leader, repair = backend.platform, backend.leader, config.repair
        self._backend, self._config, self._on_event = backend, config, on_event
        self._may_act = repair.enabled or backend.isolator is not None
        self._totals = Totals()
        self._ledger_client = client = LedgerClient(backend.store)
        self._watch = watch = Watch(platform, config, self._emit, client.clock, query_coverage)
        runner = RepairRunner(watch, platform, client, self._emit, repair.timeouts)
        self._repair = RepairController(runner, repair.budget, leader if repair.enabled else None)
        acting = (backend.isolator, leader) if backend.isolator else None
        self._quarantine = QuarantineController(
            watch, client, self._emit, config.quarantine, acting
        )

    async def run(self, serve: bool = True) -> None:
        backend, watch, interval = self._backend, self._watch, self._config.watch.interval
        async with AsyncExitStack() as listening, asyncio.TaskGroup() as tasks:
            for task in backend.tasks:
                tasks.create_task(task())
            if serve:
                host, port = self._config.watch.listen
                listener = listening.enter_context(sockets.listen(host, port))
                server = watch_server(self._metrics, lambda: watch.scheduler.is_alive, interval)
                tasks.create_task(server.run(listener))
                log.info("serving on http://%s", spelled_address(host, listener.getsockname()[1]))
            # The repair controller reports a problem with the ledger once it runs.
            with suppress(PlatformError):
                watch.ledger_sync.adopt(await self._ledger_client.read())
            narrowed(await watch.nodes.take_inventory(), self._config.platform.nodes)
            if self._may_act:
                tasks.create_task(backend.leader.keep())
            if backend.conditions:
                tasks.create_task(backend.conditions.run(self._conditions, self._is_off, interval))
            tasks.create_task(self._repair.run(interval))
            tasks.create_task(self._quarantine.run(interval))
            await watch.scheduler.run()

    def _metrics(self) -> WatchMetrics:
        return WatchMetrics(
            report=self._watch.reporter.report(),
            totals=self._totals,
            ledger=self._ledger_client.ledger,
            ledger_works=self._repair.ledger_trouble is None,
            refusals=self._repair.refusals | self._quarantine.refusals,
            acts=self._backend.leader.held,
            sweeps=self._watch.nodes.sweeps,
            last_sweep=self._watch.scheduler.last_sweep,
            may_act=self._may_act,
            now=self._ledger_client.clock(),
            dropped_lines=dropped_lines(),
        )

    def _emit(self, event: Event) -> None:
        self._on_event(event)
        self._totals.count(event)
        # All replicas see the same findings, so only the leader publishes them.
        is_ours = self._backend.leader.held or not self._may_act or event.event is EventType.ACTED
        if self._backend.events and is_ours:
            self._backend.events.add(event)

    def _conditions(self) -> NodeConditions | None:
        return self._watch.nodes.faults.node_conditions() if self._backend.leader.held else None

    def _is_off(self) -> bool:
        return bool(self._ledger_client.switched_off)
