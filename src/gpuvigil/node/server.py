"""A small HTTP server with limited memory, in which no client can block another."""

import asyncio
import logging
import re
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

import httptools

from gpuvigil.node.sockets import most_files, patiently, send_all

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 128
LONGEST_REQUEST = 16 * 1024
_TAKES_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))", re.IGNORECASE)
_IDLE = 120.0
_HEADERS_OF_USE = (b"authorization", b"accept-encoding", b"host", b"forwarded", b"x-forwarded-for")


@dataclass(frozen=True)
class Response:
    status: int
    body: Iterable[bytes] = ()
    headers: Mapping[str, str] = field(default_factory=lambda: {"Content-Type": "text/plain"})
    length: int | None = None
    """Given for a body that is made while it is sent."""


def refusal(status: HTTPStatus) -> Response:
    return Response(status, [f"{status.phrase}\n".encode()])


class Request:
    """httptools calls the `on_` methods."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.target = self.method = ""
        self.headers: dict[str, str] = {}
        self.is_whole = self.keeps_alive = False
        self._parser = httptools.HttpRequestParser(self)

    @property
    def takes_gzip(self) -> bool:
        return bool(_TAKES_GZIP.search(self.headers.get("accept-encoding", "")))

    def feed(self, data: bytes) -> None:
        """Raises httptools.HttpParserError."""
        with suppress(httptools.HttpParserUpgrade):
            self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        # Of pipelined requests, only the first is answered.
        self.keeps_alive = False

    def on_url(self, piece: bytes) -> None:
        if not self.is_whole:
            self.target += piece.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in _HEADERS_OF_USE and not self.is_whole:
            self.headers[name.decode().lower()] = value.decode("latin-1")

    def on_message_complete(self) -> None:
        if not self.is_whole:
            self.is_whole, self.method = True, self._parser.get_method().decode()
            self.keeps_alive = (
                self._parser.should_keep_alive() and self._parser.get_http_version() == "1.1"
            )

    def close(self) -> None:
        del self._parser  # Break the reference cycle, so that no garbage collection is needed.


@dataclass
class _Client:
    address: str
    served: bool = False


@dataclass(frozen=True)
class Tls:
    wrap: Callable[[socket.socket], ssl.SSLSocket]
    """Wraps a socket, without doing the handshake."""
    admits: Callable[[ssl.SSLSocket], bool] = lambda _: True


def most_connections() -> int:
    """Return the connection limit, which leaves enough file descriptors for our own work."""
    return min(MOST_CONNECTIONS, most_files() // 8)


@dataclass
class Server:
    answer: Callable[[Request], Awaitable[Response]]
    tls: Callable[[], Tls | None] = lambda: None
    read_timeout: float = 10.0
    write_timeout: float = 30.0
    _clients: dict[asyncio.Task[None], _Client] = field(default_factory=dict)

    async def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        most = most_connections()
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    connection, address = await patiently(listener, listener.accept)
                except OSError:
                    await asyncio.sleep(0.1)  # Out of files, or the client has left already.
                    continue
                if len(self._clients) >= most:
                    self._make_room()
                client = _Client(address[0] if address else "")
                task = tasks.create_task(self._serve(connection, client))
                self._clients[task] = client
                task.add_done_callback(lambda done: self._clients.pop(done, None))
                await asyncio.sleep(0)

    def _make_room(self) -> None:
        """Close one connection of the host that has the most. Prefer one that sent no request."""
        held = Counter(client.address for client in self._clients.values())
        task, _ = max(self._clients.items(), key=lambda it: (held[it[1].address], not it[1].served))
        del self._clients[task]
        task.cancel()

    async def _serve(self, connection: socket.socket, client: _Client) -> None:
        try:
            connection.setblocking(False)
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls := self.tls():
                connection = tls.wrap(connection)
                async with asyncio.timeout(self.read_timeout):
                    await patiently(connection, connection.do_handshake)
                if not tls.admits(connection):
                    return
            while await self._exchange(connection, client):  # noqa: ASYNC110 (takes turns)
                await asyncio.sleep(0)
        except OSError as error:
            log.debug("a client at %s is gone: %r", client.address, error)
        except Exception:
            log.exception("a request from %s could not be answered", client.address)
        finally:
            connection.close()

    async def _exchange(self, connection: socket.socket, client: _Client) -> bool:
        """Answer one request. Return whether the connection stays open."""
        request = Request(client.address)
        try:
            response = await self._receive(
                connection, request, _IDLE if client.served else self.read_timeout
            )
        finally:
            request.close()
        keeps_alive = request.keeps_alive and not response
        if not response:
            client.served = True
            response = await self.answer(request)
        length = sum(map(len, response.body)) if response.length is None else response.length
        headers = {**response.headers, "Content-Length": length}
        headers |= {} if keeps_alive else {"Connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"HTTP/1.1 {response.status:d} {HTTPStatus(response.status).phrase}\r\n{lines}\r\n"
        async with asyncio.timeout(self.write_timeout):
            await send_all(connection, head.encode())
            for piece in () if request.method == "HEAD" else response.body:
                await send_all(connection, piece)
                if response.length:
                    await asyncio.sleep(0)
        return keeps_alive

    async def _receive(
        self, connection: socket.socket, request: Request, patience: float
    ) -> Response | None:
        """Read a request. Return an error response if it is invalid.

        Raises OSError, or TimeoutError.
        """
        size = 0
        async with asyncio.timeout(patience) as deadline:
            while not request.is_whole:
                if size >= LONGEST_REQUEST:
                    return refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
                data = await patiently(connection, partial(connection.recv, LONGEST_REQUEST - size))
                if not data:
                    raise ConnectionResetError
                if not size:
                    deadline.reschedule(asyncio.get_running_loop().time() + self.read_timeout)
                size += len(data)
                try:
                    request.feed(data)
                except httptools.HttpParserError:
                    return refusal(HTTPStatus.BAD_REQUEST)
        return None
