"""Runs `gpuvigil remediate`."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from gpuvigil.app.fleet import open_fleet
from gpuvigil.app.signals import until_interrupted
from gpuvigil.config.fleet import Config
from gpuvigil.controllers.manual_remediation import remediate_now
from gpuvigil.controllers.remediation_runner import RemediationLedger
from gpuvigil.core.errors import InputError, no_such
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.remediation import Remediation
from gpuvigil.fleet.watch import Watch
from gpuvigil.node.driver import boot_id
from gpuvigil.storage.ledger_client import LedgerClient

_TARGET_HINT = "For a plain host, give the watch's TARGET after the node's name."


def run_remediate(config: Config, node: str, say: Callable[[str], None]) -> Remediation | None:
    """Return None if it was interrupted."""
    ended = None

    async def run() -> None:
        nonlocal ended
        ended = await _remediate(config, node, say)

    config = replace(
        config,
        platform=replace(config.platform, nodes=(node,)),
        remediation=replace(config.remediation, enabled=True),
    )
    asyncio.run(until_interrupted(run()))
    return ended


async def _remediate(config: Config, node: str, say: Callable[[str], None]) -> Remediation:
    steps: list[Event] = []

    def emit(event: Event) -> None:
        if event.event in (EventType.ACTED, EventType.WAITING):
            say(event.detail)
        steps.extend([event] if event.event is EventType.ACTED else ())

    async with open_fleet(config) as (backend, _):
        client = LedgerClient(backend.store)
        watch = Watch(backend.platform, config, emit, client.clock)
        watch.ledger_sync.adopt(await client.read())
        inventory = await watch.nodes.take_inventory()
        if node not in watch.nodes.states:
            if inventory.findings:
                raise InputError(inventory.findings[0].evidence)
            raise no_such("node", node, (it.name for it in inventory.nodes), _TARGET_HINT)
        assert backend.remediator
        ledger = RemediationLedger(watch, client, emit, config.remediation, boot_id(Path("/")))
        try:
            return await remediate_now(ledger, backend.remediator, backend.isolator, node)
        finally:
            if backend.events:
                await backend.events.send(steps)
