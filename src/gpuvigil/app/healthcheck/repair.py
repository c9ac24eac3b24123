"""Repairs this host's monitoring in the background, when a health check starts it."""

import asyncio
import logging

from gpuvigil.app.healthcheck.syslog import log_to_syslog
from gpuvigil.clients.access import Access
from gpuvigil.clients.http import open_http
from gpuvigil.config.fleet import Config, PlatformConfig
from gpuvigil.config.healthcheck import HealthcheckConfig, load_settings, own_name
from gpuvigil.controllers.repair import RepairController
from gpuvigil.controllers.repair_runner import RepairRunner
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.model.events import Event
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Exporter, Node
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.remediation.repair_steps import RepairTimeouts
from gpuvigil.fleet.watch import Watch
from gpuvigil.formats.address import EXPORTER_PORT, exporter_url
from gpuvigil.platforms.local.platform import LocalPlatform
from gpuvigil.storage.file_store import FileStore
from gpuvigil.storage.ledger_client import LedgerClient

log = logging.getLogger("gpuvigil")

_LONGEST_LIFE = 4 * RepairTimeouts().step_timeout
_LONGEST_PAUSE = 5.0


async def _run(settings: HealthcheckConfig) -> None:
    state = FileStore(settings.state_dir)
    async with asyncio.timeout(_LONGEST_LIFE), asyncio.TaskGroup() as tasks:
        leading = tasks.create_task(state.keep())
        await asyncio.sleep(0)
        # Otherwise a watch, or the repair of an earlier check, is running.
        if state.held:
            await _repair(own_name(), settings, state)
        leading.cancel()


async def _repair(name: str, settings: HealthcheckConfig, state: FileStore) -> None:
    config = Config(
        platform=PlatformConfig(nodes=(name,)),
        detection=DetectionConfig(settings.collect_interval),
        repair=settings.repair_config,
    )
    detection, repair = config.detection, config.repair
    node = Node(name, Exporter(exporter_url(settings.exporter, "http", EXPORTER_PORT)))
    async with open_http(detection.timeout) as http:
        platform = LocalPlatform(http, Access(), node, settings.host_root, repair)
        ledger_client = LedgerClient(state)
        watch = Watch(platform, config, _tell, ledger_client.clock)
        runner = RepairRunner(watch, platform, ledger_client, _tell, repair.timeouts)
        controller = RepairController(runner, repair.budget, state)
        watch.ledger_sync.adopt(await ledger_client.read())
        await watch.nodes.take_inventory()
        before = None
        while context := await watch.collector.check_now(name):
            await controller.tick()
            problems = context.diagnosis.problems
            # A watch acts on a finding once two checks agree.
            is_settled = not problems or (problems == before and Code.UNDECIDED not in problems)
            if is_settled and not ledger_client.ledger.open_attempts:
                return
            before = problems
            await asyncio.sleep(min(detection.interval(node), _LONGEST_PAUSE))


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
