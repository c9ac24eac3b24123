"""Sends HTTP requests with a total deadline and a size limit. It follows no redirect."""

import asyncio
import errno
import math
import os
import ssl
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from enum import Enum, auto
from tempfile import SpooledTemporaryFile
from types import SimpleNamespace
from urllib.parse import urlsplit

import aiohttp

from gpuvigil import __version__
from gpuvigil.clients.access import Access
from gpuvigil.clients.repeated_get import LARGEST, RepeatedGet
from gpuvigil.core.model.scrape import REFUSED
from gpuvigil.core.text import span
from gpuvigil.formats.text import MAX_BYTES

_HEADERS = {"User-Agent": f"gpuvigil/{__version__}", "Accept-Encoding": "gzip"}
_FORGET_AFTER = 120.0
_SMALL_BODY = 256 * 1024
_FAIR_SHARE = 4 << 20
_MOST_IN_MEMORY, _MOST_IN_FILES = MAX_BYTES, 16 * MAX_BYTES


class RequestFailure(Enum):
    UNREACHABLE = auto()
    TLS = auto()
    REFUSED = auto()
    CLOSED = auto()
    STALLED = auto()
    CUT_OFF = auto()
    NOT_HTTP = auto()
    TOO_LARGE = auto()


class RequestError(Exception):
    def __init__(self, fault: RequestFailure, reason: str) -> None:
        super().__init__(reason)
        self.fault = fault


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes
    """The body as it was sent. `formats.text.decode` decompresses it, with the same limit."""


@dataclass(frozen=True, slots=True)
class Payload:
    data: bytes
    content_type: str


@dataclass(slots=True)
class _Progress:
    connected: bool = False
    received: int = 0


class _Response(aiohttp.ClientResponse):
    address: object = None
    """The server's socket address."""

    async def start(self, connection: aiohttp.connector.Connection) -> aiohttp.ClientResponse:
        self.address = connection.transport and connection.transport.get_extra_info("peername")
        return await super().start(connection)


class Http:
    def __init__(self, session: aiohttp.ClientSession, timeout: float, most_kept: int) -> None:
        self.timeout = timeout
        self._most_kept = most_kept
        self._kept: set[str] = set()
        self._session = session
        self._repeated: dict[str, tuple[RepeatedGet, float]] = {}
        self._tidied_at = 0.0
        self._buffered = 0

    async def request(
        self,
        url: str,
        access: Access,
        method: str = "GET",
        payload: Payload | None = None,
        patience: float = 0.0,
    ) -> Reply:
        """Send a request. `patience` is added to the deadline, for a long poll.

        Raises RequestError.
        """
        seconds = self.timeout + patience
        async with self._open(url, access, method, payload, seconds) as (response, progress):
            return Reply(response.status, response.headers, await self._read(response, progress))

    async def poll(self, url: str, access: Access, patience: float = 0.0) -> Reply:
        """Send a GET that is repeated often. After a good answer it uses `RepeatedGet`."""
        key, _, query = url.partition("?")
        seconds, (get, _) = self.timeout + patience, self._repeated.pop(key, (None, 0))
        self._kept.discard(key)
        if get:
            # A long poll has its own share of the open files.
            is_long = bool(patience)
            keep = is_long or (get.is_kept_open and len(self._kept) < self._most_kept)
            try:
                answer = await get.fetch(query, seconds, keep, is_long)
            except TimeoutError:
                reason = f"connected, but got no whole answer within {span(seconds)}"
                raise RequestError(RequestFailure.STALLED, reason) from None
            if answer:
                self._remember(key, get, is_counted=not is_long)
                return Reply(200, answer.headers, answer.body or b"")
        async with self._open(url, access, "GET", None, seconds) as (response, progress):
            reply = Reply(response.status, response.headers, await self._read(response, progress))
        framed = "Content-Length" in reply.headers or "Transfer-Encoding" in reply.headers
        if reply.status == 200 and framed and len(reply.body) < LARGEST:
            assert isinstance(response, _Response)
            headers = {**_HEADERS, **access.headers}
            if new := RepeatedGet.prepare(key, response.address, access, headers):
                new.is_kept_open = not get or get.is_kept_open
                self._remember(key, new)
        return reply

    def close(self) -> None:
        self._forget(math.inf)

    def _remember(self, key: str, get: RepeatedGet, is_counted: bool = True) -> None:
        now = asyncio.get_running_loop().time()
        if other := self._repeated.get(key):
            other[0].close()
        self._repeated[key] = get, now
        if is_counted and get.has_a_connection:
            self._kept.add(key)
        # Forget the URLs of pods that are gone.
        if now > self._tidied_at + _FORGET_AFTER:
            self._forget(self._tidied_at)
            self._tidied_at = now

    def _forget(self, unused_since: float) -> None:
        for key in [key for key, it in self._repeated.items() if it[1] <= unused_since]:
            self._repeated.pop(key)[0].close()
            self._kept.discard(key)

    async def follow(
        self, url: str, access: Access, seconds: float, on_line: Callable[[bytes], None]
    ) -> Reply:
        """Pass on each line as it arrives. The reply has a body only if its status is not 200."""
        plain = replace(access, headers={**access.headers, "Accept-Encoding": "identity"})
        async with self._open(url, plain, "GET", None, seconds) as (response, progress):
            if response.status != 200:
                return Reply(
                    response.status, response.headers, await self._read(response, progress)
                )
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                if len(rest) > MAX_BYTES:
                    raise _too_large()
                for line in lines:
                    on_line(line)
            return Reply(200, response.headers, b"")

    @asynccontextmanager
    async def _open(
        self, url: str, access: Access, method: str, payload: Payload | None, seconds: float
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, _Progress]]:
        progress = _Progress()
        kind = {"Content-Type": payload.content_type} if payload else {}
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.request(
                    method,
                    url,
                    data=payload.data if payload else None,
                    headers={**access.headers, **kind},
                    ssl=access.tls or True,
                    server_hostname=access.server_name if url.startswith("https:") else None,
                    proxy=_proxy_for(url, access.proxies),
                    allow_redirects=False,
                    trace_request_ctx=progress,
                ) as response,
            ):
                yield response, progress
        except TimeoutError:
            raise _late(progress, seconds) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _explain(error, url, progress) from None
        finally:
            self._buffered -= progress.received

    async def _read(self, response: aiohttp.ClientResponse, progress: _Progress) -> bytes:
        """Read a body. When memory is full, large bodies go to temporary files, so none has to
        wait.
        """
        with SpooledTemporaryFile() as body:
            async for chunk in response.content.iter_any():
                progress.received += len(chunk)
                self._buffered += len(chunk)
                if max(progress.received, response.content_length or 0) > MAX_BYTES:
                    raise _too_large()
                if self._buffered > _MOST_IN_FILES and progress.received > _FAIR_SHARE:
                    raise RequestError(
                        RequestFailure.UNREACHABLE, "too many large answers came at once"
                    )
                try:
                    if self._buffered > _MOST_IN_MEMORY and progress.received > _SMALL_BODY:
                        body.rollover()
                    body.write(chunk)
                except OSError as error:
                    reason = f"cannot keep the answer in a temporary file: {error.strerror}"
                    raise RequestError(RequestFailure.UNREACHABLE, reason) from None
            body.seek(0)
            return body.read()


@asynccontextmanager
async def open_http(
    timeout: float, keep_alive: bool = False, most_kept: int = 0
) -> AsyncIterator[Http]:
    """`keep_alive` keeps the connections of `request` open, and `most_kept` those of `poll`."""
    trace = aiohttp.TraceConfig()
    trace.on_request_headers_sent.append(_note_connected)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive),
        timeout=aiohttp.ClientTimeout(total=None),
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=64 * 1024,
        trace_configs=[trace],
        response_class=_Response,
    ) as session:
        with closing(Http(session, timeout, most_kept)) as http:
            yield http


async def _note_connected(_: object, context: SimpleNamespace, __: object) -> None:
    context.trace_request_ctx.connected = True


def _proxy_for(url: str, proxies: Mapping[str, str]) -> str | None:
    if not proxies:
        return None
    parts = urlsplit(url)
    proxy = proxies.get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass_environment(parts.netloc, proxies):  # type: ignore[attr-defined]
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _too_large() -> RequestError:
    return RequestError(
        RequestFailure.TOO_LARGE, f"the answer is past the limit of {MAX_BYTES >> 20} MiB"
    )


def _late(progress: _Progress, timeout: float) -> RequestError:
    if not progress.connected:
        return RequestError(RequestFailure.UNREACHABLE, f"no connection within {span(timeout)}")
    what = "only a part of the answer" if progress.received else "no answer"
    return RequestError(RequestFailure.STALLED, f"connected, but got {what} within {span(timeout)}")


def _explain(error: Exception, url: str, progress: _Progress) -> RequestError:
    """Describe an error in our own words, because aiohttp's can contain a proxy's password."""
    if tls := _tls_cause(error):
        detail = getattr(tls, "verify_message", None) or getattr(tls, "reason", None) or tls
        return RequestError(
            RequestFailure.TLS, f"TLS failed: {str(detail).replace('_', ' ').lower()}"
        )
    match error:
        case aiohttp.ClientConnectorError():
            return _explain_connecting(error)
        case aiohttp.ClientHttpProxyError():
            return RequestError(
                RequestFailure.UNREACHABLE, f"the proxy answered HTTP {error.status}"
            )
        case aiohttp.InvalidURL():
            return RequestError(
                RequestFailure.UNREACHABLE, "the address, or the proxy's, is not valid"
            )
        case aiohttp.ClientPayloadError():
            return RequestError(
                RequestFailure.CUT_OFF, "the answer is cut off: the connection closed early"
            )
        case aiohttp.ClientResponseError() | aiohttp.http.HttpProcessingError():
            return RequestError(RequestFailure.NOT_HTTP, "the answer is not HTTP")
    if url.startswith("https:") and not progress.received:
        # Under TLS 1.3 a server rejects a client certificate only after the handshake.
        return RequestError(
            RequestFailure.TLS, "the server closed the connection after the TLS handshake"
        )
    return RequestError(RequestFailure.CLOSED, "the connection was closed without an answer")


def _explain_connecting(error: aiohttp.ClientConnectorError) -> RequestError:
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return RequestError(RequestFailure.UNREACHABLE, "the proxy cannot be reached")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return RequestError(RequestFailure.UNREACHABLE, f"DNS lookup failed: {error.strerror}")
    # A name with an IPv4 and an IPv6 address fails twice, and then only the text tells how.
    if f"[Errno {errno.ECONNREFUSED}]" in str(error.os_error):
        return RequestError(RequestFailure.REFUSED, REFUSED)
    cause = os.strerror(error.errno) if error.errno else "the handshake was broken off"
    return RequestError(RequestFailure.UNREACHABLE, f"cannot connect: {cause}")


def _tls_cause(error: BaseException | None) -> BaseException | None:
    found = None
    while error:
        found = error if isinstance(error, ssl.SSLError) else found
        error = error.__cause__
    return found
