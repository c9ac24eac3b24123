"""A fast HTTP GET for the usual scrape: no TLS, an IP address, and a small 200 response.

It costs much less CPU than aiohttp. In any other case the caller repeats the request with aiohttp.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import httptools

LARGEST = 256 * 1024


@dataclass(frozen=True, slots=True)
class PlainGet:
    family: socket.AddressFamily
    address: tuple[str, int]
    request: bytes

    @classmethod
    def prepare(cls, url: str, headers: Mapping[str, str]) -> Self | None:
        """Prepare a request, or return None if it is not that simple."""
        parts = urlsplit(url)
        try:
            host = ipaddress.ip_address(parts.hostname or "")
        except ValueError:
            return None
        lines = [
            f"GET {parts.path}{'?' if parts.query else ''}{parts.query} HTTP/1.1",
            f"Host: {parts.netloc}",
            "Connection: close",
            *(f"{name}: {value}" for name, value in headers.items()),
        ]
        if parts.scheme != "http" or not all(it.isascii() and it.isprintable() for it in lines):
            return None
        family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
        return cls(family, (str(host), parts.port or 80), "\r\n".join([*lines, "", ""]).encode())

    async def fetch(self, timeout: float) -> bytes | None:
        """Return the body of a 200 response, or None. Raises TimeoutError if no answer comes."""
        loop = asyncio.get_running_loop()
        try:
            connection = socket.socket(self.family)
        except OSError:
            return None
        with connection:
            exchange = _Exchange(loop, connection, self.request)
            timer = loop.call_later(timeout, exchange.time_out)
            try:
                connection.setblocking(False)
                connection.connect_ex(self.address)
                exchange.send()
                return await exchange.result
            finally:
                timer.cancel()
                exchange.stop_listening()


class Reply:
    """httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self.is_done = False
        self.body: bytes | None = None
        """Set only for a complete 200 response."""
        self._received = 0
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Parse received bytes. Empty data means that the connection was closed. Never raises."""
        self._received += len(data)
        if not data or self._received > LARGEST:
            self.is_done = True
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.is_done = True

    def on_message_complete(self) -> None:
        if not self.is_done and self._parser.get_status_code() == 200:
            self.body = b"".join(self._chunks)
        self.is_done = True

    def close(self) -> None:
        # Break the reference cycle, which would keep the page until a garbage collection.
        del self._parser


class _Exchange:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, connection: socket.socket, request: bytes
    ) -> None:
        self.result: asyncio.Future[bytes | None] = loop.create_future()
        self._loop = loop
        self._connection = connection
        self._request = request
        self._sent = False
        self._reply = Reply()

    def send(self, was_waiting: bool = False) -> None:
        try:
            whole = self._connection.send(self._request) == len(self._request)
        except BlockingIOError:
            self._loop.add_writer(self._connection.fileno(), self.send, True)
            return
        except OSError:
            whole = False
        if was_waiting:
            self._loop.remove_writer(self._connection.fileno())
        if not whole:
            self._finish(None)
            return
        self._sent = True
        self._loop.add_reader(self._connection.fileno(), self._receive)

    def time_out(self) -> None:
        if self._sent and not self.result.done():
            self.result.set_exception(TimeoutError())
        self._finish(None)

    def stop_listening(self) -> None:
        stop = self._loop.remove_reader if self._sent else self._loop.remove_writer
        stop(self._connection.fileno())
        self._reply.close()

    def _receive(self) -> None:
        try:
            data = self._connection.recv(64 * 1024)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._reply.feed(data)
        if self._reply.is_done:
            self._finish(self._reply.body)

    def _finish(self, body: bytes | None) -> None:
        if not self.result.done():
            self.result.set_result(body)
