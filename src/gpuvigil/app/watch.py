"""Joins the parts of a watch: the checks, the controllers, the history and the web server."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path

from gpuvigil.app.notifier import Notifier, destinations
from gpuvigil.app.output import dropped_lines
from gpuvigil.app.watch_pages import MetricsOf, page_cache, watch_routes
from gpuvigil.config.fleet import Config
from gpuvigil.controllers.quarantine import QuarantineController
from gpuvigil.controllers.remediation import RemediationController
from gpuvigil.controllers.remediation_runner import RemediationLedger
from gpuvigil.controllers.repair import RepairController
from gpuvigil.controllers.repair_runner import RepairRunner
from gpuvigil.core.checks.judgement import Judgement, check_changes
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.health.node_condition import NodeConditions
from gpuvigil.core.model.events import Emit, Event, EventType, changes
from gpuvigil.core.model.inventory import narrowed
from gpuvigil.core.model.ledger import SPLIT_THE_FLEET, too_many_nodes
from gpuvigil.core.model.restart_targets import Refusal
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.history.recorder import HistoryRecorder
from gpuvigil.fleet.history.workload_lookup import WorkloadLookup
from gpuvigil.fleet.history.writer import HistoryWriter
from gpuvigil.fleet.link_memory import LinkMemory
from gpuvigil.fleet.other_fleet import FleetGuard
from gpuvigil.fleet.status import StatusWriter
from gpuvigil.fleet.watch import Watch
from gpuvigil.formats.address import spelled_address
from gpuvigil.node import sockets
from gpuvigil.node.driver import boot_id
from gpuvigil.node.server import Server
from gpuvigil.platforms.backend import Backend
from gpuvigil.report.metrics import Totals, WatchMetrics
from gpuvigil.storage.ledger_client import LedgerClient

log = logging.getLogger(__name__)

_POLL = 0.5


class WatchApp:
    """It quarantines only if the backend has an isolator."""

    def __init__(
        self,
        backend: Backend,
        config: Config,
        on_event: Emit,
        query_coverage: CoverageQuery | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        platform, leader, repair = backend.platform, backend.leader, config.repair
        self._backend, self._config, self._on_event = backend, config, on_event
        self._may_act = repair.enabled or backend.isolator is not None
        self._totals = Totals()
        self._ledger_client = client = LedgerClient(backend.store, clock)
        self._watch = watch = Watch(platform, config, self._emit, client.clock, query_coverage)
        runner = RepairRunner(watch, platform, client, self._emit, repair.timeouts)
        self._repair = RepairController(runner, repair.budget, leader if repair.enabled else None)
        acting = (backend.isolator, leader) if backend.isolator else None
        self._quarantine = QuarantineController(
            watch, client, self._emit, config.quarantine, acting
        )
        remediations = RemediationLedger(watch, client, self._emit, config.remediation, _own_boot())
        self._remediation = RemediationController(
            remediations, leader, backend.remediator, config.quarantine.hold
        )
        interval, clock = config.watch.interval, client.clock
        self._recorder = recorder = HistoryRecorder(watch, backend.isolator, interval, clock)
        self._workloads = WorkloadLookup(
            recorder, watch.nodes, backend.workloads, self._emit, clock
        )
        self.history = HistoryWriter(
            recorder,
            watch.nodes,
            backend.store,
            clock,
            interval,
            self._speaks_for_all,
            self._may_act,
        )
        self._status = StatusWriter(watch, config, clock, self._refusals, self.history)
        self._pages = page_cache(watch, self._prepare_metrics, interval)
        self._routes = watch_routes(
            watch, self._pages, self.history, backend.isolator, clock, config.watch
        )
        self._notifiers = [
            Notifier(it, self._host_of, config.ledger_flags, self._totals.notifications)
            for it in destinations(config.watch)
        ]
        self._runbook_url = config.watch.runbook_url or ""

    def reload(self) -> None:
        """Read the policy and the list of targets again."""
        log.info("reading the policy and the list of targets again")
        self._watch.nodes.policy_source.reload()
        if self._backend.reload:
            self._backend.reload()

    def count_nodes(self) -> int:
        return len(self._watch.nodes.states)

    async def run(self, serve: bool = True, may_move: bool = False) -> None:
        """With `may_move`, it raises OtherFleetError if another fleet has the ledger."""
        backend, watch, interval = self._backend, self._watch, self._config.watch.interval
        async with AsyncExitStack() as listening, asyncio.TaskGroup() as tasks:
            for task in backend.tasks:
                tasks.create_task(task())
            if serve:
                host, port = self._config.watch.listen
                listener = listening.enter_context(sockets.listen(host, port))
                tasks.create_task(Server(self._routes.answer).run(listener))
                port = listener.getsockname()[1]
                log.info("serving on http://%s", spelled_address(host, port))
                name = socket.gethostname() if host in (None, "0.0.0.0", "::") else host
                own = f"http://{spelled_address(name, port)}/runbook"
                self._runbook_url = self._runbook_url or own
            await self._open_the_fleet(tasks, may_move)
            links = LinkMemory(watch.nodes, backend.store)
            await links.sync(may_write=False)
            tasks.create_task(links.run(interval, self._speaks_for_all))
            if self._may_act:
                tasks.create_task(backend.leader.keep())
                tasks.create_task(self._announce_on_election())
            if backend.conditions:
                tasks.create_task(backend.conditions.run(self._conditions, self._is_off, interval))
            for notifier in self._notifiers:
                tasks.create_task(notifier.run())
            if self._config.policy.file:
                tasks.create_task(self._follow_policy())
            tasks.create_task(self._status.run(backend.store, self._speaks_for_all))
            for part in (self._recorder, self._workloads, self.history):
                tasks.create_task(part.run())
            tasks.create_task(self._repair.run(interval))
            tasks.create_task(self._quarantine.run(interval))
            if backend.isolator:
                tasks.create_task(self._remediation.run(interval))
            await watch.scheduler.run()

    async def _open_the_fleet(self, tasks: asyncio.TaskGroup, may_move: bool) -> None:
        """Read the ledger and the inventory. Raises InputError and OtherFleetError."""
        nodes, backend, platform = self._watch.nodes, self._backend, self._config.platform
        # The repair controller reports a problem with the ledger once it runs.
        with suppress(PlatformError):
            self._watch.ledger_sync.adopt(await self._ledger_client.read())
        guard = FleetGuard(nodes, backend.store, self._ledger_client.clock, self._may_act)
        if may_move:
            await guard.check()
        narrowed(await nodes.take_inventory(), platform.nodes)
        if refusal := too_many_nodes(len(nodes.included)):
            raise InputError(f"{refusal}. {SPLIT_THE_FLEET}")
        if may_move:
            tasks.create_task(guard.run(backend.leader, self._config.watch.interval))

    async def _prepare_metrics(self) -> MetricsOf:
        troubled, _ = await self._status.nodes_by_attention()
        return partial(
            WatchMetrics,
            totals=deepcopy(self._totals),
            ledger=self._ledger_client.ledger,
            ledger_works=self._repair.ledger_trouble is None,
            refusals=self._refusals(),
            acts=self._backend.leader.held,
            sweeps=self._watch.nodes.sweeps,
            last_sweep=self._watch.scheduler.last_sweep,
            may_act=self._may_act,
            now=self._ledger_client.clock(),
            dropped_lines=dropped_lines(),
            nodes=troubled,
            runbook_url=self._runbook_url,
            flags=self._config.ledger_flags,
            notify_works=not any(it.is_failing for it in self._notifiers),
            history_works=not self.history.trouble,
        )

    def _emit(self, event: Event) -> None:
        self._on_event(event)
        self._totals.count(event)
        self._pages.note_event()
        self._recorder.note(event)
        self._status.changed.set()
        if self._speaks_for_all() or event.event in (EventType.ACTED, EventType.REMOVED):
            self._publish(event)

    def _publish(self, event: Event) -> None:
        if self._backend.events:
            self._backend.events.add(event)
        for notifier in self._notifiers:
            notifier.add(event)

    def _speaks_for_all(self) -> bool:
        """All replicas see the same findings, so only the leader publishes them."""
        return self._backend.leader.held or not self._may_act

    async def _announce_on_election(self) -> None:
        """Notify of the findings that came up while no replica, or another one, was the leader."""
        was_leader = False
        while True:
            if self._backend.leader.held and not was_leader:
                states = self._watch.nodes.states
                findings = {None: self._watch.reporter.announced}
                findings_of = findings | {name: it.findings for name, it in states.items()}
                events = [
                    it for name, each in findings_of.items() for it in changes(name, (), each)
                ]
                for name, state in states.items():
                    events += check_changes(name, Judgement(), state.judgement)
                for event in events:
                    for notifier in self._notifiers:
                        notifier.add(event)
            was_leader = self._backend.leader.held
            await asyncio.sleep(_POLL)

    async def _follow_policy(self) -> None:
        nodes, error = self._watch.nodes, None
        while True:
            await asyncio.sleep(_POLL)
            if nodes.refresh_policy():
                log.info("the policy was reloaded")
                nodes.faults.news.set()
            if error != (error := nodes.policy_source.error):
                await self._watch.reporter.announce()

    def _refusals(self) -> dict[str, Refusal]:
        return self._repair.refusals | self._quarantine.refusals

    def _host_of(self, node: str) -> str:
        known = self._watch.nodes.states.get(node)
        return known.host if known else ""

    async def _conditions(self) -> NodeConditions | None:
        return (
            await self._watch.nodes.faults.node_conditions() if self._backend.leader.held else None
        )

    def _is_off(self) -> bool:
        return bool(self._ledger_client.switched_off)


def _own_boot() -> str:
    """Return "" in a pod or in our systemd unit, which start again after a reboot."""
    is_started_again = os.environ.keys() & {"KUBERNETES_SERVICE_HOST", "STATE_DIRECTORY"}
    return "" if is_started_again else boot_id(Path("/"))
