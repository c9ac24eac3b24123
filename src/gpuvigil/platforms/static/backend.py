"""Opens the targets that the user lists as a backend."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.platforms.backend import (
    Backend,
    Clients,
    SavedState,
    backend_without_scheduler,
    existing_file_store,
)
from gpuvigil.platforms.static.platform import StaticPlatform
from gpuvigil.platforms.targets import configured_targets


def detect(config: Config, environ: Mapping[str, str]) -> bool:
    return config.platform.name == "auto" and bool(config.platform.targets)


@asynccontextmanager
async def open_backend(config: Config, clients: Clients) -> AsyncIterator[Backend]:
    inventory = configured_targets(config.platform.targets, config, clients.access.scheme)
    if config.repair.enabled and not clients.restart_command:
        raise InputError("--repair on targets needs --restart-command")
    platform = StaticPlatform(clients.http, clients.access, inventory, clients.restart_command)
    yield backend_without_scheduler(platform, config)


@asynccontextmanager
async def open_saved_state(config: Config) -> AsyncIterator[SavedState]:
    yield SavedState(existing_file_store(config))
