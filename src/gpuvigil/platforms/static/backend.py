"""Opens the targets that the user lists as a backend."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.platforms.backend import (
    Backend,
    Clients,
    backend_without_scheduler,
    saved_state_without_scheduler,
)
from gpuvigil.platforms.static.platform import StaticPlatform
from gpuvigil.platforms.target_source import TargetSource


def detect(config: Config, environ: Mapping[str, str]) -> bool:
    return config.platform.name == "auto" and bool(config.platform.targets)


@asynccontextmanager
async def open_backend(config: Config, clients: Clients) -> AsyncIterator[Backend]:
    source = TargetSource(config.platform.targets, config, clients)
    inventory = await source.read()
    if config.repair.enabled and not clients.restart_command:
        raise InputError("--repair on targets needs --restart-command")
    platform = StaticPlatform(clients.http, clients.access, inventory, clients.restart_command)
    backend = backend_without_scheduler(platform, config, lambda: platform.nodes)
    yield replace(backend, tasks=[partial(source.follow, platform.update)], reload=source.reload)


open_saved_state = saved_state_without_scheduler
