"""The agent's HTTP routes. No response waits for the driver, the kubelet or a disk."""

import asyncio
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace as replace_fields
from functools import cached_property
from http import HTTPStatus
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace

from gpuvigil.core.checks.signals import CLOCK_EVENTS
from gpuvigil.core.model.agent_report import GpuStatus, Health
from gpuvigil.core.model.scrape import LAST_XID
from gpuvigil.formats import agent_report
from gpuvigil.formats.pod_resources import Allocation
from gpuvigil.node.agent.http.auth import WebAuth
from gpuvigil.node.agent.metrics import own_page
from gpuvigil.node.agent.metrics.gpu_page import Derived, PageStyle, Served, gpu_page
from gpuvigil.node.agent.service import AgentService
from gpuvigil.node.agent.workloads.mapper import WorkloadMapper
from gpuvigil.node.nvml.messages import Identity, Reading
from gpuvigil.node.server import Request, Response, refusal

_TEXT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Vary": "Accept-Encoding"}
_NONCE = re.compile(r"[\w-]{0,128}", re.ASCII)
_USUAL_WAIT = 30.0
# A small window, since it is copied for each scrape. Rows repeat within 8 KiB.
_GZIP_WINDOW = 16 + 13
_INDEX = Response(200, [b"gpuvigil agent: /metrics, /health, /v1/report\n"])


class _Page:
    """The cached page, without the last lines that change with each scrape. It is gzipped once."""

    def __init__(self, text: str) -> None:
        self._plain = text.encode(errors="replace")

    def plain(self, last_lines: bytes) -> Sequence[bytes]:
        return self._plain, last_lines

    def gzipped(self, last_lines: bytes) -> Sequence[bytes]:
        packed, packer = self._packed
        packer = packer.copy()
        return packed, packer.compress(last_lines) + packer.flush()

    @cached_property
    def _packed(self) -> tuple[bytes, "zlib._Compress"]:
        packer = zlib.compressobj(wbits=_GZIP_WINDOW, memLevel=4)
        return packer.compress(self._plain) + packer.flush(zlib.Z_SYNC_FLUSH), packer


class Routes:
    def __init__(
        self,
        service: AgentService,
        style: PageStyle,
        auth: Callable[[], WebAuth],
        key: bytes | None,
    ) -> None:
        self._service = service
        self._style = style
        self._auth = auth
        self._key = key
        self._now = asyncio.get_running_loop().time
        self._workloads = WorkloadMapper()
        self._page, self._made_of = _Page(""), object()

    def note_pods(self, allocations: Sequence[Allocation]) -> None:
        self._workloads = replace(self._workloads, allocations=allocations)

    def note_jobs(self, jobs: Mapping[str, Sequence[str]]) -> None:
        self._workloads = replace(self._workloads, jobs=jobs)

    async def answer(self, request: Request) -> Response:
        auth = self._auth()
        if await auth.admits(request.headers.get("authorization", "")):
            response, extra = await self._route(request), auth.headers
        else:
            response, extra = refusal(HTTPStatus.UNAUTHORIZED), {"WWW-Authenticate": "Basic"}
        return (
            replace_fields(response, headers={**extra, **response.headers}) if extra else response
        )

    async def _route(self, request: Request) -> Response:
        path, _, query = request.target.partition("?")
        if request.method not in ("GET", "HEAD"):
            return refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        if path == "/metrics":
            return self._metrics(request.takes_gzip)
        if path == agent_report.PATH:
            return await self._report(dict(parse_qsl(query)))
        # This checks only the server. A broken driver must not get the agent killed.
        if path == "/health":
            return Response(200, [b"OK\n"])
        return _INDEX if path == "/" else refusal(HTTPStatus.NOT_FOUND)

    def _metrics(self, gzipped: bool) -> Response:
        now, service = self._now(), self._service
        readings = service.sample_cache.readings(now)
        made_of = service.revision, len(readings), self._workloads
        if made_of != self._made_of:
            served = [*self._served(readings, now)]
            text = gpu_page(self._style, served, self._workloads)
            self._page, self._made_of = _Page(text + own_page.steady_part(service, now)), made_of
        last_lines = own_page.moving_part(service, now).encode()
        if gzipped:
            return Response(
                200, self._page.gzipped(last_lines), _TEXT | {"Content-Encoding": "gzip"}
            )
        return Response(200, self._page.plain(last_lines), _TEXT)

    def _served(self, readings: Sequence[Reading], now: float) -> Iterator[Served]:
        """Yield the GPUs to serve. A lost GPU keeps its XID rows, so that alerts see XID 79."""
        service, by_index = self._service, {it.index: it for it in readings}
        on_bus = sorted(gpu.pci for gpu in service.report.gpus)
        for gpu in service.report.gpus:
            if gpu.index is not None and (reading := by_index.get(gpu.index)):
                yield Served(reading, self._derived(gpu, reading, now))
            elif gpu.device_key:
                index = gpu.index if gpu.index is not None else on_bus.index(gpu.pci)
                reading = service.sample_cache.last_good.get(gpu.uuid) or _without_values(
                    gpu, index
                )
                derived = self._derived(gpu, reading, now)
                if any(xid for rows in derived.values() for _, xid in rows.get(LAST_XID, ())):
                    yield Served(reading, derived, has_values=False)

    def _derived(self, gpu: GpuStatus, reading: Reading, now: float) -> dict[int | None, Derived]:
        report, counts = self._service.report, self._service.counts
        fault = next((it for it in report.faults if it.device_key == gpu.device_key), None)
        # Do not serve 0 for a GPU whose XIDs we cannot see.
        sees_xids = gpu.monitored or (fault and not fault.recovered)
        has_clocks = gpu.health is Health.RESPONDING and CLOCK_EVENTS in reading.values
        clocks = counts.of_clocks(gpu.device_key, now) if has_clocks else {}
        return {
            instance: {
                **clocks,
                **(counts.of_xids(gpu.device_key, instance, fault, now) if sees_xids else {}),
            }
            for instance in (None, *(it.id for it in reading.instances))
        }

    async def _report(self, query: Mapping[str, str]) -> Response:
        nonce = query.get("nonce", "")
        try:
            after, wait = int(query.get("after", -1)), float(query.get("wait", _USUAL_WAIT))
        except ValueError:
            after, wait = -1, -1
        if not (wait >= 0 and _NONCE.fullmatch(nonce)):
            return Response(
                400, [b"after and wait are numbers; a nonce is up to 128 letters or digits\n"]
            )
        if after == self._service.report.sequence:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(wait, agent_report.LONGEST_WAIT)):
                    await self._service.news.wait()
        body = msgspec.json.encode(self._service.dated_report(nonce))
        signed = (
            {agent_report.SIGNATURE: agent_report.signature(self._key, body)} if self._key else {}
        )
        return Response(
            200, [body], {"Content-Type": "application/json", "Cache-Control": "no-store", **signed}
        )


def _without_values(gpu: GpuStatus, index: int) -> Reading:
    """Return an empty reading for a GPU that has not answered since the agent started."""
    bus_id = f"{gpu.pci.upper():0>14}.0" if gpu.pci else ""
    return Reading(index, gpu.health, 0, Identity(gpu.uuid, bus_id, gpu.model, None))
