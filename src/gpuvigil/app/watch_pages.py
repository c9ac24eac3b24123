"""Connects the watch's HTTP routes to what the watch knows."""

from collections.abc import Awaitable, Callable
from functools import partial

from gpuvigil.clients.files import read_key
from gpuvigil.clients.reloading_file import ReloadingFile
from gpuvigil.config.fleet import WatchConfig
from gpuvigil.core.health.fault_names import described
from gpuvigil.core.history.node_incidents import driver_of, gpus_of
from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.monitoring.report import Report
from gpuvigil.fleet.history.writer import HistoryWriter
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.fleet.watch import Watch
from gpuvigil.report.html import NodeFacts
from gpuvigil.report.metrics import WatchMetrics
from gpuvigil.report.server import WatchRoutes
from gpuvigil.report.snapshots import FleetSnapshot, PageCache

MetricsOf = Callable[[Report], WatchMetrics]


def page_cache(
    watch: Watch, prepare_metrics: Callable[[], Awaitable[MetricsOf]], interval: float
) -> PageCache:
    async def prepare() -> Callable[[], FleetSnapshot]:
        report, metrics = watch.reporter.prepare_report(), await prepare_metrics()
        policy, nodes = watch.nodes.policy, [it.node for it in watch.nodes.states.values()]

        def build() -> FleetSnapshot:
            pools = {it.name: pool.name for it in nodes if (pool := policy.pool_of(it))}
            return FleetSnapshot(built := report(), metrics(built), pools)

        return build

    return PageCache(prepare, interval)


def watch_routes(
    watch: Watch,
    cache: PageCache,
    history: HistoryWriter,
    isolator: Isolator | None,
    clock: Callable[[], float],
    config: WatchConfig,
) -> WatchRoutes:
    """Raises InputError if the token cannot be read."""
    file = config.history_token_file
    return WatchRoutes(
        cache=cache,
        history=history.history,
        node_facts=partial(_node_facts, watch.nodes, isolator),
        is_alive=lambda: watch.scheduler.is_alive,
        clock=clock,
        token=ReloadingFile(lambda: (read_key(file), [file])) if file else lambda: None,
        refresh=config.interval,
    )


def _node_facts(nodes: FleetNodes, isolator: Isolator | None, name: str) -> NodeFacts:
    if not (state := nodes.states.get(name)):
        return NodeFacts()
    # Only the leader reads the marks. Every watch reads the ledger.
    held = [f"In quarantine for {described(it)}" for it in nodes.ledger.held(name)]
    if it := nodes.ledger.current_remediations().get(name):
        held.append(f"Remediation: {it.step}" + (f" ({it.wait.what})" if it.wait.what else ""))
    marks = isolator.marks().get(name, ()) if isolator else ()
    pool = nodes.policy.pool_of(state.node)
    return NodeFacts(gpus_of(state), [*held, *marks], pool.name if pool else "", driver_of(state))
