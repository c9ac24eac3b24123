"""Opens this host as a backend."""

import shlex
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from msgspec.structs import replace

from gpuvigil.config.fleet import Config
from gpuvigil.config.repair import RepairConfig
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.platforms.backend import (
    Backend,
    Clients,
    backend_without_scheduler,
    saved_state_without_scheduler,
)
from gpuvigil.platforms.local.platform import LocalPlatform
from gpuvigil.platforms.target_source import TargetSource


def detect(config: Config, environ: Mapping[str, str]) -> bool:
    return config.platform.name in ("auto", "local")


@asynccontextmanager
async def open_backend(config: Config, clients: Clients) -> AsyncIterator[Backend]:
    targets, scheme = config.platform.targets, clients.access.scheme
    loopback = f"{scheme}://127.0.0.1:{config.scrape.exporter_port}"
    nodes = (await TargetSource(targets or [loopback], config, clients).read()).nodes
    if len(nodes) != 1:
        raise InputError("--platform local takes one target at most: this host's exporter")
    node = nodes[0] if targets else replace(nodes[0], name=socket.gethostname())
    repair = None if config.command == "audit" else config.repair
    node = replace(node, commands=_runbook(config.repair))
    platform = LocalPlatform(clients.http, clients.access, node, config.host.host_root, repair)
    yield backend_without_scheduler(platform, config, lambda: {node.name: node})


def _runbook(repair: RepairConfig) -> Runbook:
    exporter, hostengine = shlex.quote(repair.exporter_unit), shlex.quote(repair.hostengine_unit)
    return Runbook(
        exporter_log=f"journalctl -u {exporter} -n 50",
        restart_exporter=f"sudo systemctl restart {exporter}",
        restart_hostengine=f"sudo systemctl try-restart {hostengine}",
    )


open_saved_state = saved_state_without_scheduler
