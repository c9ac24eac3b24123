"""Opens this host as a backend."""

import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from msgspec.structs import replace

from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.platforms.backend import (
    Backend,
    Clients,
    SavedState,
    backend_without_scheduler,
    existing_file_store,
)
from gpuvigil.platforms.local.platform import LocalPlatform
from gpuvigil.platforms.targets import configured_targets


def detect(config: Config, environ: Mapping[str, str]) -> bool:
    return config.platform.name in ("auto", "local")


@asynccontextmanager
async def open_backend(config: Config, clients: Clients) -> AsyncIterator[Backend]:
    targets, scheme = config.platform.targets, clients.access.scheme
    loopback = f"{scheme}://127.0.0.1:{config.scrape.exporter_port}"
    nodes = configured_targets(targets or [loopback], config, scheme).nodes
    if len(nodes) != 1:
        raise InputError("--platform local takes one target at most: this host's exporter")
    node = nodes[0] if targets else replace(nodes[0], name=socket.gethostname())
    repair = None if config.command == "audit" else config.repair
    platform = LocalPlatform(clients.http, clients.access, node, config.host.host_root, repair)
    yield backend_without_scheduler(platform, config)


@asynccontextmanager
async def open_saved_state(config: Config) -> AsyncIterator[SavedState]:
    yield SavedState(existing_file_store(config))
