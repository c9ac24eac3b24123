"""What a health check leaves running: `watch --platform local --repair`, until all is settled."""

import asyncio
import logging

from gpuvigil.app.healthcheck.syslog import log_to_syslog
from gpuvigil.clients.access import Access
from gpuvigil.clients.http import open_http
from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.config.healthcheck import Settings, load_settings, own_name
from gpuvigil.controllers.repair import Repairer
from gpuvigil.controllers.repair_runner import Attempts
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.model.events import Event
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Exporter, Node
from gpuvigil.core.monitoring.detection import Policy
from gpuvigil.core.remediation.budget import Budget
from gpuvigil.core.remediation.repair_steps import Pace
from gpuvigil.fleet import watch
from gpuvigil.formats.address import exporter_url
from gpuvigil.platforms.local.platform import LocalPlatform, Services
from gpuvigil.storage.file_store import StateDir
from gpuvigil.storage.ledger_client import Keeper

log = logging.getLogger("gpuvigil")

_PACE = Pace()
_LONGEST_LIFE = 4 * _PACE.step_timeout
_LONGEST_PAUSE = 5.0


async def _run(settings: Settings) -> None:
    state = StateDir(settings.state_dir)
    async with asyncio.timeout(_LONGEST_LIFE), asyncio.TaskGroup() as tasks:
        leading = tasks.create_task(state.keep())
        await asyncio.sleep(0)
        # Else an earlier check's repair is still at it, or a watch is.
        if state.held:
            await _repair(own_name(), settings, state)
        leading.cancel()


async def _repair(name: str, settings: Settings, state: StateDir) -> None:
    policy, text = Policy(settings.collect_interval), settings.restart_command
    command = RestartCommand.parse(text, _PACE.step_timeout) if text else None
    services = Services(settings.exporter_unit, settings.hostengine_unit, command=command)
    node = Node(name, Exporter(exporter_url(settings.exporter, "http", 9400)))
    async with open_http(policy.timeout) as http:
        platform = LocalPlatform(http, Access(), node, settings.host_root, services)
        keeper = Keeper(state)
        sight = watch.Watch(platform, policy, watch.Settings(only=[name]), _tell, keeper.clock)
        repairer = Repairer(Attempts(sight, platform, keeper, _tell, _PACE), Budget(), state)
        sight.adopt(await keeper.read())
        await sight.take_inventory()
        before = None
        while situation := await sight.look_now(name):
            await repairer.tick()
            problems = situation.diagnosis.problems
            # A watch takes a finding up once two looks agree on it.
            is_settled = not problems or (problems == before and Code.UNDECIDED not in problems)
            if is_settled and not keeper.ledger.open_attempts:
                return
            before = problems
            await asyncio.sleep(min(policy.interval(node), _LONGEST_PAUSE))


def _tell(event: Event) -> None:
    if event.code != Code.UNDECIDED:
        log.warning("%s %s: %s", event.action or event.event, event.code, event.detail)


if __name__ == "__main__":
    log_to_syslog(and_stdout=False)
    logging.getLogger("gpuvigil.storage.file_store").disabled = True
    try:
        asyncio.run(_run(load_settings()))
    except* (InputError, PlatformError, TimeoutError) as errors:
        log.error("the repair has stopped: %r", errors.exceptions[0])
