"""Shows a repair, a remediation and their history on the simulated fleet, as part of the demo."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click

from gpuvigil.app.history import ask_store
from gpuvigil.app.watch import WatchApp
from gpuvigil.config.fleet import Config, PlatformConfig, WatchConfig
from gpuvigil.config.repair import RepairConfig
from gpuvigil.core.history.query import Question
from gpuvigil.core.model.events import Emit, Event
from gpuvigil.core.model.ledger import Outcome
from gpuvigil.core.model.remediation import Step, Wait
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.core.remediation.repair_steps import RepairTimeouts
from gpuvigil.platforms.backend import Backend
from gpuvigil.report.history.table import history_table
from gpuvigil.sim.demo import BLIND_HOSTENGINE, BREAKING, COLLECT_INTERVAL
from gpuvigil.sim.isolator import SimIsolator
from gpuvigil.sim.platform import MemoryStore, SimPlatform
from gpuvigil.sim.remediator import SimRemediator
from gpuvigil.sim.workloads import SimWorkloads

TIMEOUTS = RepairTimeouts(step_timeout=20, grace=5)
_SWEEP, _HOLD, _PATIENCE = 0.25, 1.0, 60.0


async def show_repair(platform: SimPlatform, store: MemoryStore) -> bool:
    click.echo(f"\nNow `gpuvigil watch --repair --node {BLIND_HOSTENGINE}`, sped up:\n")
    async with _watching(
        platform, store, BLIND_HOSTENGINE, SimIsolator(platform.by_name)
    ) as actions:
        while (action := await actions.get()) not in tuple(Outcome):
            pass
    return action == Outcome.REPAIRED


async def show_quarantine(platform: SimPlatform, store: MemoryStore) -> bool:
    click.echo(f"\nNow `gpuvigil watch --quarantine --remediate --node {BREAKING}`:\n")
    agent, isolator = platform.agents[BREAKING], SimIsolator(platform.by_name)
    harmed, broken = agent.host.gpus[2], agent.host.gpus[5]
    async with _watching(platform, store, BREAKING, isolator) as actions:
        _show("kernel", "", agent.log_xid(harmed, 43))
        _show("kernel", "", agent.log_xid(broken, 79, "GPU has fallen off the bus."))
        await actions.get()
        tainted = isolator.marks()
        _show(
            "scheduler",
            "",
            f"keeps work off {', '.join(tainted[BREAKING])} alone: XID 43 is ignored",
        )
        steps = [await actions.get()]
        while steps[-1] not in ("untaint", Step.NEEDS_PERSON):
            steps.append(await actions.get())
    return tainted == {BREAKING: [broken.pci]} and Step.DONE in steps and not isolator.marks()


async def show_history(store: MemoryStore, since: float) -> bool:
    click.echo("\nNow `gpuvigil history`, for those two watches:\n")
    answer, stamp = await ask_store(store, Question(time.time() - since))
    click.echo(history_table(answer, stamp, whole=True), nl=False)
    ended = {(it.node, it.code) for it in answer.incidents if it.end}
    return ended >= {(BLIND_HOSTENGINE, "hostengine-blind"), (BREAKING, "xid")}


async def keep_watch(
    platform: SimPlatform, store: MemoryStore, listen: tuple[str | None, int]
) -> None:
    """Run a watch with one GPU in quarantine. It repairs nothing, so the faults stay visible."""
    agent = platform.agents[BREAKING]
    agent.log_xid(agent.host.gpus[0], 119, "Timeout waiting for RPC from GSP!")
    isolator = SimIsolator(platform.by_name)
    config = WatchConfig(COLLECT_INTERVAL, listen)
    await _watch_app(platform, store, (), isolator, lambda _: None, config).run()


@asynccontextmanager
async def _watching(
    platform: SimPlatform, store: MemoryStore, node: str, isolator: SimIsolator
) -> AsyncIterator[asyncio.Queue[str]]:
    actions = asyncio.Queue[str]()

    def tell(event: Event) -> None:
        _show(event.action or event.event, event.code, event.detail)
        if event.action:
            actions.put_nowait(event.action)

    async with asyncio.timeout(_PATIENCE), asyncio.TaskGroup() as tasks:
        app = _watch_app(platform, store, (node,), isolator, tell, WatchConfig(_SWEEP))
        watching = tasks.create_task(app.run(serve=False))
        yield actions
        while app.history.open_on(node):  # noqa: ASYNC110 (nothing tells of the last one)
            await asyncio.sleep(_SWEEP)
        watching.cancel()


def _watch_app(
    platform: SimPlatform,
    store: MemoryStore,
    only: tuple[str, ...],
    isolator: SimIsolator,
    on_event: Emit,
    watch: WatchConfig,
) -> WatchApp:
    config = Config(
        platform=PlatformConfig(nodes=only),
        detection=DetectionConfig(COLLECT_INTERVAL, settle_time=1, grace=TIMEOUTS.grace),
        watch=watch,
        repair=RepairConfig(enabled=bool(only), timeouts=TIMEOUTS),
        quarantine=QuarantineConfig(_HOLD),
    )
    obstacles = {} if only else {BREAKING: Wait("maintenance", "the demo keeps it broken")}
    remediator, workloads = (
        SimRemediator(platform.agents, obstacles=obstacles),
        SimWorkloads(platform.by_name),
    )
    backend = Backend(platform, store, store, isolator, workloads=workloads, remediator=remediator)
    return WatchApp(backend, config, on_event)


def _show(what: str, code: str, detail: str) -> None:
    click.echo(f"  {what:18} {code:16}  {detail}")
