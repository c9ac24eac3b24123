"""Finds the addresses of the exporters behind a Service, through DNS or Prometheus."""

import asyncio
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from gpuvigil.clients.prometheus import Prometheus, PrometheusError
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import EXPORTER_PORT, exporter_url, spelled_address

_INSTANCES = 'count by (instance) ({__name__=~"DCGM_FI_DEV_(TOTAL_ENERGY_CONSUMPTION|FB_USED)"})'


async def of_headless_service(url: str, timeout: float) -> list[str]:
    """Return the pod addresses of a headless Service, or none for any other. Raises OSError."""
    parts = urlsplit(url)
    async with asyncio.timeout(timeout):
        found = await asyncio.get_running_loop().getaddrinfo(
            parts.hostname, None, type=socket.SOCK_STREAM
        )
    # An ordinary Service has one address of each family.
    hosts = max(
        ({str(it[4][0]) for it in found if it[0] == family} for family, *_ in found), key=len
    )
    urls = [parts._replace(netloc=spelled_address(it, parts.port or 80)).geturl() for it in hosts]
    return sorted(urls) if len(urls) > 1 else []


async def scraped_by(prometheus: Prometheus, service_url: str) -> list[str]:
    """Return the exporters that Prometheus scrapes.

    A failure is reported by the audit's own query.
    """
    service, urls = urlsplit(service_url), set()
    with suppress(PrometheusError):
        for series in await prometheus.query(_INSTANCES):
            with suppress(InputError):
                instance = series.metric.get("instance", "")
                urls.add(exporter_url(instance, service.scheme, service.port or EXPORTER_PORT))
    return sorted(url for url in urls if urlsplit(url).netloc != service.netloc)
