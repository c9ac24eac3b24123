"""Repeats a GET that has worked, on a bare socket: with or without TLS, on a kept connection.

It takes a fraction of aiohttp's CPU and memory. It knows only a small 200 response. In any other
case the caller repeats the request with aiohttp, which explains what is wrong.
"""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Any, Self
from urllib.parse import urlsplit

import httptools

from gpuvigil.clients.access import Access, tls_context

LARGEST = 256 * 1024
_NAME_LASTS = 60.0


class Answer:
    """httptools calls the `on_` methods."""

    def __init__(self, with_headers: bool = False) -> None:
        self.is_done = self.keeps_alive = False
        self.body: bytes | None = None
        """Set only for a complete 200 response."""
        self.headers: dict[str, str] = {}
        self.received = 0
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self.on_header = self._note_header if with_headers else None
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Parse received bytes. Empty data means that the connection was closed. Never raises."""
        self.received += len(data)
        if not data or self.received > LARGEST:
            self.is_done = True
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.is_done, self.keeps_alive = True, False

    def on_message_begin(self) -> None:
        # A second response would be taken for the answer to the next request.
        self.keeps_alive = False

    def on_message_complete(self) -> None:
        if not self.is_done and self._parser.get_status_code() == 200:
            self.body, self.keeps_alive = b"".join(self._chunks), self._parser.should_keep_alive()
        self.is_done = True

    def close(self) -> None:
        # Break the reference cycles, which would keep the page until a garbage collection.
        del self._parser, self.on_header

    def _note_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").title()] = value.decode("latin-1")


class RepeatedGet:
    """Use it for one request at a time."""

    __slots__ = (
        "_address",
        "_head",
        "_host",
        "_kept",
        "_name",
        "_resolved_at",
        "_tls",
        "is_kept_open",
    )

    def __init__(self, address: Any, head: bytes, host: str, access: Access | None) -> None:
        self.is_kept_open = True
        """False once the server has closed an idle connection, as dcgm-exporter does."""
        self._address, self._head, self._host = address, head, host
        self._tls = (access.tls or _default_tls()) if access else None
        self._name = (access.server_name if access else None) or host
        self._kept: socket.socket | None = None
        self._resolved_at: float | None = None

    @classmethod
    def prepare(
        cls, url: str, address: Any, access: Access, headers: Mapping[str, str]
    ) -> Self | None:
        """`address` is where the URL has just answered. Return None if it is not that simple."""
        parts = urlsplit(url)
        lines = [f"Host: {parts.netloc}", *(f"{name}: {it}" for name, it in headers.items())]
        is_plain = all(it.isascii() and it.isprintable() for it in (url, *lines))
        if not (is_plain and address and parts.hostname) or "@" in parts.netloc or access.proxies:
            return None
        head = f"GET {parts.path or '/'}\0 HTTP/1.1\r\n" + "".join(f"{it}\r\n" for it in lines)
        return cls(
            address, head.encode(), parts.hostname, access if parts.scheme == "https" else None
        )

    @property
    def has_a_connection(self) -> bool:
        return self._kept is not None

    def close(self) -> None:
        if self._kept:
            self._kept.close()
        self._kept = None

    async def fetch(self, query: str, seconds: float, keep: bool, is_long: bool) -> Answer | None:
        """Return a 200 response, or None. Raises TimeoutError if it connects and gets no answer.

        Only a request with a query gets the response's headers.
        """
        request = self._head.replace(b"\0", f"?{query}".encode() if query else b"", 1)
        request += b"\r\n" if keep else b"Connection: close\r\n\r\n"
        exchange, self._kept = _Exchange(self._kept, seconds, bool(query)), None
        try:
            if self._host != self._address[0] and not await self._is_still_there(seconds):
                return None
            if exchange.connection and not await exchange.repeat(request, is_long):
                self.is_kept_open = False
            if not exchange.connection:
                await exchange.connect(self._address, self._tls, self._name)
                await exchange.ask(request)
            if keep and exchange.answer.keeps_alive:
                self._kept, exchange.connection = exchange.connection, None
        except TimeoutError:
            if exchange.is_stalled:
                raise
            # A firewall can drop an idle connection without a word.
            self.is_kept_open = False
        except OSError:
            return None
        finally:
            exchange.close()
        return None if exchange.answer.body is None else exchange.answer

    async def _is_still_there(self, seconds: float) -> bool:
        """Return whether the host name still has our address. Raises OSError."""
        loop = asyncio.get_running_loop()
        self._resolved_at = self._resolved_at or loop.time()
        if loop.time() - self._resolved_at < _NAME_LASTS:
            return True
        async with asyncio.timeout(seconds):
            found = await loop.getaddrinfo(self._host, self._address[1], type=socket.SOCK_STREAM)
        self._resolved_at = loop.time()
        return any(it[4][0] == self._address[0] for it in found)


class _Exchange:
    """One request and its deadline. Methods raise OSError, of which TimeoutError is one."""

    def __init__(
        self, connection: socket.socket | None, seconds: float, with_headers: bool
    ) -> None:
        self.connection, self.answer = connection, Answer(with_headers)
        self.is_stalled = False
        """A timeout from now on is the server's fault."""
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(seconds, self._time_out)
        self._waiter: asyncio.Future[None] | None = None
        self._is_late = False

    async def connect(self, address: Any, tls: ssl.SSLContext | None, name: str) -> None:
        self.is_stalled = False
        self.connection = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self.connection.setblocking(False)
        self.connection.connect_ex(address)
        if not tls:
            return None
        await self._ready(to_write=True)
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        secure = tls.wrap_socket(
            self.connection, server_hostname=name, do_handshake_on_connect=False
        )
        self.connection = secure
        while True:
            try:
                return secure.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                await self._ready(isinstance(error, ssl.SSLWantWriteError))

    async def repeat(self, request: bytes, is_long: bool) -> bool:
        """Ask on the kept connection. Return False if the server had closed it."""
        assert self.connection
        try:
            await self.ask(request, is_trusted=is_long)
        except (ConnectionError, ssl.SSLError):
            if self.answer.received:
                raise
        if self.answer.received:
            return True
        self.connection.close()
        self.connection, self.answer.is_done = None, False
        return False

    async def ask(self, request: bytes, is_trusted: bool = True) -> None:
        """`is_trusted` says that the connection is known to work."""
        connection, answer = self.connection, self.answer
        assert connection
        while request:
            try:
                request = request[connection.send(request) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                await self._ready(to_write=True)
        self.is_stalled = is_trusted
        while not answer.is_done:
            await self._ready()
            try:
                while not answer.is_done:
                    answer.feed(connection.recv(64 * 1024))
            except (BlockingIOError, ssl.SSLWantReadError):
                continue

    def close(self) -> None:
        self._timer.cancel()
        self.answer.close()
        if self.connection:
            self.connection.close()

    async def _ready(self, to_write: bool = False) -> None:
        assert self.connection
        loop, file = self._loop, self.connection.fileno()
        # The caller has tried once more since the deadline: an answer may have come meanwhile.
        if self._is_late:
            raise TimeoutError
        self._waiter = loop.create_future()
        (loop.add_writer if to_write else loop.add_reader)(file, self._wake)
        try:
            await self._waiter
        finally:
            (loop.remove_writer if to_write else loop.remove_reader)(file)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _time_out(self) -> None:
        self._is_late = True
        self._wake()


@cache
def _default_tls() -> ssl.SSLContext:
    return tls_context(None, None, None)
