"""Connects to the platform and to the Prometheus that the settings name."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from gpuvigil.clients.access import Access
from gpuvigil.clients.files import read_key
from gpuvigil.clients.http import Http, open_http
from gpuvigil.clients.prometheus import Prometheus
from gpuvigil.config.access import read_access
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.fleet.agent_poller import most_kept_connections
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.prometheus import read_coverage
from gpuvigil.formats.address import base_url
from gpuvigil.platforms.backend import Backend, Clients
from gpuvigil.platforms.registry import factory_for


@asynccontextmanager
async def open_fleet(config: Config) -> AsyncIterator[tuple[Backend, CoverageQuery | None]]:
    """Yield the backend, and the query for Prometheus if one is named. Raises InputError."""
    restart_command, access = config.repair.command(), scrape_access(config)
    most_kept = most_kept_connections() if config.command == "watch" else 0
    async with open_http(config.detection.timeout, most_kept=most_kept) as http:
        prometheus = _prometheus(config, http)
        clients = Clients(http, access, prometheus, restart_command)
        async with factory_for(config).open_backend(config, clients) as backend:
            yield backend, _coverage_query(prometheus, config) if prometheus else None


def scrape_access(config: Config) -> Access:
    """Read the credentials for exporters and agents. Raises InputError."""
    scrape = config.scrape
    key = read_key(scrape.key_file) if scrape.key_file else None
    return replace(read_access(scrape.access, config.command, scrape.use_proxy), key=key)


def _coverage_query(prometheus: Prometheus, config: Config) -> CoverageQuery:
    max_age, settle_time = config.prometheus.max_age, config.detection.settle_time
    return partial(read_coverage, prometheus, max_age=max_age, settle_time=settle_time)


def _prometheus(config: Config, http: Http) -> Prometheus | None:
    settings = config.prometheus
    if not settings.url:
        return None
    access = read_access(settings, config.command, config.scrape.use_proxy)
    if tenant := settings.tenant:
        header = settings.tenant_header
        if not (f"{header}{tenant}".isprintable() and header.replace("-", "_").isidentifier()):
            raise InputError("--prometheus-tenant and its header must be plain text")
        access = replace(access, headers={**access.headers, header: tenant})
    return Prometheus(http, base_url(settings.url, access.scheme), access)
