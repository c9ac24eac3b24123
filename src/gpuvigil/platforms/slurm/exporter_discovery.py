"""Finds the exporters of Slurm nodes on Kubernetes, where they run in other pods."""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from gpuvigil.clients import exporter
from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http
from gpuvigil.clients.prometheus import Prometheus
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.scrape import REFUSED, Failure, Page
from gpuvigil.core.text import span
from gpuvigil.platforms.slurm import addresses
from gpuvigil.platforms.slurm.service import Answer, Endpoint, Round, Service

DEFAULT_SERVICE = "http://nvidia-dcgm-exporter.gpu-operator.svc:9400/metrics"

_AT_A_TIME = 128
_KEPT_FOR = 60.0


@dataclass
class DiscoveredExporters:
    direct: dict[str, Endpoint] = field(default_factory=dict)
    """The exporters at the nodes' own addresses, by node."""
    addressed: list[Endpoint] = field(default_factory=list)
    ways: list[str] = field(default_factory=list)
    """How the exporters were found, in words."""
    sampled: Round | None = None

    @property
    def backends(self) -> list[Endpoint]:
        """The exporters behind the Service, without duplicates and without the direct ones."""
        taken = {uuid for it in self.direct.values() for uuid in it.uuids}
        distinct = []
        for backend in (*self.addressed, *(self.sampled.backends if self.sampled else ())):
            if taken.isdisjoint(backend.uuids):
                distinct.append(backend)
                taken |= backend.uuids
        return distinct


class ExporterDiscovery:
    def __init__(
        self,
        http: Http,
        access: Access,
        url: str,
        why: str,
        settle_time: float,
        prometheus: Prometheus | None = None,
    ) -> None:
        """`why` is the reason for asking this Service, for the report."""
        self.service = Service(url, self._ask, settle_time)
        self.why = why
        self._http = http
        self._access = access
        self._prometheus = prometheus
        self._slots = asyncio.Semaphore(_AT_A_TIME)
        self._last: tuple[Mapping[str, str] | None, float, DiscoveredExporters] = (
            None,
            -math.inf,
            DiscoveredExporters(),
        )

    async def find(self, urls: Mapping[str, str]) -> DiscoveredExporters:
        """Search for exporters.

        `urls` has each node's own address. A search is slow, so it is cached.
        """
        now, (before, at, found) = asyncio.get_running_loop().time, self._last
        if urls != before or now() - at > _KEPT_FOR:
            found = await self._find(urls)
            self._last = urls, now(), found
        return found

    async def _find(self, urls: Mapping[str, str]) -> DiscoveredExporters:
        there = await self._listening(urls.values())
        found = DiscoveredExporters(
            {name: there[url] for name, url in urls.items() if url in there}
        )
        if urls and len(found.direct) == len(urls):
            return found
        url = self.service.url
        if self._prometheus:
            scraped = await addresses.scraped_by(self._prometheus, url)
            await self._add(found, scraped, "the addresses that Prometheus scrapes")
        try:
            headless = await self._headless()
        except OSError as error:
            cause = error.strerror or f"no answer within {span(self._http.timeout)}"
            found.sampled = Round(url)
            found.sampled.note(Answer(Failure(Code.NO_ACCESS, f"DNS lookup failed: {cause}")))
            return found
        if not await self._add(found, headless, f"the addresses of the headless Service {url}"):
            found.sampled = await self.service.sample_all()
            found.ways.append(f"the Service {url}")
        return found

    async def _headless(self) -> list[str]:
        # Behind a proxy a name need not resolve here, and a certificate is for the name.
        needs_name = urlsplit(self.service.url).scheme == "https" and not self._access.server_name
        if self._access.proxies or needs_name:
            return []
        return await addresses.of_headless_service(self.service.url, self._http.timeout)

    async def _add(self, found: DiscoveredExporters, urls: Sequence[str], way: str) -> bool:
        known = {it.url for it in (*found.direct.values(), *found.addressed)}
        there = await self._listening(urls)
        found.addressed += [backend for url, backend in there.items() if url not in known]
        found.ways += [way] if there else []
        return bool(there)

    async def _listening(self, urls: Iterable[str]) -> dict[str, Endpoint]:
        urls = list(dict.fromkeys(urls))
        answers = zip(urls, await asyncio.gather(*map(self._ask, urls)), strict=True)
        return {
            url: Endpoint(url, it.host, it.uuids) for url, it in answers if _is_there(it.result)
        }

    async def _ask(self, url: str) -> Answer:
        async with self._slots:
            return Answer(*await exporter.scrape_with_host(self._http, url, self._access))


def _is_there(result: Page | Failure) -> bool:
    """Return whether an exporter is at the address, healthy or not."""
    if isinstance(result, Page):
        return True
    return result.code in (Code.EXPORTER_HUNG, Code.EXPORTER_DOWN) and result.reason != REFUSED
