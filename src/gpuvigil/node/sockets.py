"""Non-blocking socket calls, with or without TLS.

asyncio's transports would copy each page for each slow reader, and take 256 KiB for each TLS
handshake before we could count the connection.
"""

import asyncio
import resource
import socket
import ssl
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from gpuvigil.core.errors import TemporaryError
from gpuvigil.formats.address import spelled_address

Result = TypeVar("Result")


async def ready(file: int, to_write: bool = False) -> None:
    loop = asyncio.get_running_loop()
    add, remove = (
        (loop.add_writer, loop.remove_writer) if to_write else (loop.add_reader, loop.remove_reader)
    )
    event = asyncio.Event()
    add(file, event.set)
    try:
        await event.wait()
    finally:
        remove(file)


async def patiently(
    connection: socket.socket, attempt: Callable[[], Result], to_write: bool = False
) -> Result:
    while True:
        try:
            return attempt()
        except BlockingIOError:
            wants_write = to_write
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            wants_write = isinstance(error, ssl.SSLWantWriteError)
        await ready(connection.fileno(), wants_write)


async def send_all(connection: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[await patiently(connection, partial(connection.send, rest), to_write=True) :]


def listen(host: str | None, port: int) -> socket.socket:
    """Listen on a port. With no host, on every address. Raises TemporaryError."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (host or "") else socket.AF_INET
    try:
        return socket.create_server(
            (host or "", port), family=family, backlog=1024, dualstack_ipv6=both
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise TemporaryError(f"cannot listen on {spelled_address(host, port)}: {cause}") from None


def most_files() -> int:
    """Return how many files this process may have open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
