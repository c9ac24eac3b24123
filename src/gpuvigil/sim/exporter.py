"""Simulated exporters, as real HTTP servers on loopback."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from aiohttp import web

from gpuvigil.sim.gpu import SimGpu
from gpuvigil.sim.page import render_page
from gpuvigil.sim.servers import serving_at


@dataclass
class SimExporter:
    name: str
    gpus: list[SimGpu]
    interval: float = 1.0
    empty_for: float = 0.0
    """How long the page is empty after the first request, as during a reload."""
    address: tuple[str, int] = ("127.0.0.1", 0)
    first_request: float | None = None

    @property
    def url(self) -> str:
        return "http://{}:{}/metrics".format(*self.address)

    def page(self, now: float) -> bytes:
        if self.first_request is None:
            self.first_request = now
        age = now - self.first_request
        return b"" if age < self.empty_for else render_page(self.gpus, int(age / self.interval))


def serving(exporters: Sequence[SimExporter]) -> AbstractAsyncContextManager[None]:
    async def answer(exporter: SimExporter, request: web.BaseRequest) -> web.Response:
        if request.path == "/health":
            # The real exporter also says OK, whatever is on its page.
            return web.Response(text="OK")
        if request.path != "/metrics":
            return web.Response(status=404, text="404 page not found")
        page = exporter.page(asyncio.get_running_loop().time())
        return web.Response(body=page, content_type="text/plain", charset="utf-8")

    return serving_at(exporters, answer)
