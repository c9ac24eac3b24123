"""The watch's HTTP server. It only reads."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import generate_latest

from gpuvigil.core.errors import InputError
from gpuvigil.report.html import render_html
from gpuvigil.report.json import render_json
from gpuvigil.report.metrics import Readings


@asynccontextmanager
async def serving(
    host: str | None,
    port: int,
    readings: Callable[[], Readings],
    is_alive: Callable[[], bool],
    refresh: float,
) -> AsyncIterator[int]:
    """Gives the port that it listens on."""

    def page(
        kind: str, render: Callable[[], str]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def answer(_: web.Request) -> web.Response:
            return web.Response(text=render(), headers={"Content-Type": f"{kind}; charset=utf-8"})

        return answer

    async def healthz(_: web.Request) -> web.Response:
        if is_alive():
            return web.Response(text="ok\n")
        return web.Response(status=503, text="the sweeps have stopped\n")

    application = web.Application()
    application.add_routes(
        [
            web.get("/", page("text/html", lambda: render_html(readings().report, refresh))),
            web.get("/report", page("application/json", lambda: render_json(readings().report))),
            web.get(
                "/metrics",
                page("text/plain; version=0.0.4", lambda: generate_latest(readings()).decode()),
            ),
            web.get("/healthz", healthz),
        ]
    )
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InputError(f"cannot listen on {host or ''}:{port}: {cause}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
