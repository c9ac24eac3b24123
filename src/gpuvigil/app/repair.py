"""Runs `gpuvigil repair`: one repair of one node."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from gpuvigil.app.fleet import open_fleet
from gpuvigil.app.signals import until_interrupted
from gpuvigil.config.fleet import Config
from gpuvigil.controllers.manual_repair import repair_now
from gpuvigil.controllers.repair_runner import RepairRunner
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.ledger import Outcome
from gpuvigil.core.remediation.repair_steps import End
from gpuvigil.fleet.watch import Watch
from gpuvigil.storage.ledger_client import LedgerClient

_PAUSE = 1.0


def run_repair(config: Config, node: str, say: Callable[[str], None]) -> End:
    """`say` gets each step, and may get the same one several times."""
    end = End(Outcome.STOPPED, "interrupted")

    async def run() -> None:
        nonlocal end
        end = await _repair(_only(node, config), node, say)

    asyncio.run(until_interrupted(run()))
    return end


def _only(node: str, config: Config) -> Config:
    platform = config.platform
    has_no_cluster = platform.name == "auto" and not platform.kubernetes.names_a_cluster
    targets = (node,) if has_no_cluster and config.repair.restart_command else ()
    return replace(config, platform=replace(platform, targets=targets, nodes=(node,)))


async def _repair(config: Config, name: str, say: Callable[[str], None]) -> End:
    actions: list[Event] = []

    def emit(event: Event) -> None:
        if event.event is EventType.ACTED:
            actions.append(event)
            if event.action not in tuple(Outcome):
                say(event.detail)

    async with open_fleet(config) as (backend, _):
        client = LedgerClient(backend.store)
        watch = Watch(backend.platform, config, emit, client.clock)
        watch.ledger_sync.adopt(await client.read())
        inventory = await watch.nodes.take_inventory()
        if inventory.findings and name not in watch.nodes.states:
            raise InputError(inventory.findings[0].evidence)
        if name not in watch.nodes.states:
            where = "this host" if inventory.platform == "local" else "the cluster"
            raise InputError(f"{where} has no GPU node named {name}")

        timeouts, force = config.repair.timeouts, config.repair.force
        runner = RepairRunner(watch, backend.platform, client, emit, timeouts, force=force)
        end = await repair_now(runner, name, _PAUSE, say)
        if backend.events:
            await backend.events.send(actions)
        return end
