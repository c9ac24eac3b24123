"""A simulated Kubernetes Service: each connection goes to one of its backends."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress

Address = tuple[str, int]


@asynccontextmanager
async def service(
    backends: Sequence[Address], address: Address = ("127.0.0.1", 0)
) -> AsyncIterator[str]:
    """Run the Service, and yield its URL."""

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            answers, requests = await asyncio.open_connection(*random.choice(backends))
            await asyncio.gather(_copy(reader, requests), _copy(answers, writer))

    async with await asyncio.start_server(relay, *address) as server:
        yield "http://{}:{}/metrics".format(*server.sockets[0].getsockname())


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
