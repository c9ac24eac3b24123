"""Runs many simulated servers in one real HTTP server, each at its own address."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar

from aiohttp import web


class _Addressed(Protocol):
    address: tuple[str, int]
    """A port of 0 is filled in once it serves."""


Served = TypeVar("Served", bound=_Addressed)


@asynccontextmanager
async def serving_at(
    things: Sequence[Served], answer: Callable[[Served, web.BaseRequest], Awaitable[web.Response]]
) -> AsyncIterator[None]:
    by_address: dict[tuple[str, int], Served] = {}

    async def route(request: web.BaseRequest) -> web.Response:
        if request.transport is None:
            return web.Response(status=404)
        return await answer(by_address[request.transport.get_extra_info("sockname")], request)

    # dcgm-exporter closes an idle connection after its read timeout.
    server = web.Server(route, access_log=None, keepalive_timeout=10)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        for thing in things:
            listener = socket.create_server(thing.address)
            thing.address = listener.getsockname()
            by_address[thing.address] = thing
            await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
