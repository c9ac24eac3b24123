"""Simulated exporters, as real HTTP servers on loopback."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from gpuvigil.sim.gpu import SimGpu
from gpuvigil.sim.page import render_page


@dataclass
class SimExporter:
    name: str
    gpus: list[SimGpu]
    interval: float = 1.0
    empty_for: float = 0.0
    """From the first request, as during a reload."""
    address: tuple[str, int] = ("127.0.0.1", 0)
    """A port of 0 is filled in once it serves."""
    first_request: float | None = None

    @property
    def url(self) -> str:
        return "http://{}:{}/metrics".format(*self.address)

    def page(self, now: float) -> bytes:
        if self.first_request is None:
            self.first_request = now
        age = now - self.first_request
        return b"" if age < self.empty_for else render_page(self.gpus, int(age / self.interval))


@asynccontextmanager
async def serving(exporters: Sequence[SimExporter]) -> AsyncIterator[None]:
    by_address: dict[tuple[str, int], SimExporter] = {}

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path == "/health":
            # The real one says so whatever its page holds.
            return web.Response(text="OK")
        if request.path != "/metrics" or request.transport is None:
            return web.Response(status=404, text="404 page not found")
        exporter = by_address[request.transport.get_extra_info("sockname")]
        page = exporter.page(asyncio.get_running_loop().time())
        return web.Response(body=page, content_type="text/plain", charset="utf-8")

    # The real one closes an idle connection after its read timeout.
    server = web.Server(answer, access_log=None, keepalive_timeout=10)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        for exporter in exporters:
            listener = socket.create_server(exporter.address)
            exporter.address = listener.getsockname()
            by_address[exporter.address] = exporter
            await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
