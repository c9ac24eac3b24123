"""Checks a hostengine or an exporter once, and returns its number of GPUs with a message.

A probe runs every few seconds, so each function imports only what it needs.
"""

from contextlib import closing
from http.client import HTTPConnection, HTTPException, IncompleteRead
from urllib.parse import quote, urlsplit

from gpuvigil.clients.access import Access, tls_context
from gpuvigil.core.errors import InputError
from gpuvigil.core.text import counted
from gpuvigil.formats.text import MAX_BYTES


def probe_hostengine(host: str, port: int, timeout: float) -> tuple[int, str]:
    import asyncio

    from gpuvigil.clients.hostengine import ask_hostengine

    try:
        host.encode("idna")
    except UnicodeError:
        raise InputError(f"{host!r} is not a valid host name") from None
    answer = asyncio.run(ask_hostengine(host, port, timeout))
    if answer.gpus is None:
        return 0, f"the hostengine cannot be asked: {answer.detail}"
    return answer.gpus, answer.detail


def probe_exporter(url: str, access: Access, timeout: float) -> tuple[int, str]:
    """`timeout` applies to each read, so the caller must limit the total time."""
    from gpuvigil.core.model.scrape import Failure
    from gpuvigil.formats.metrics.page import read_page

    try:
        status, body = _get(url, access, timeout)
    except OSError as error:
        return 0, f"no page from the exporter: {error.strerror or error}"
    except HTTPException:
        return 0, "the exporter's answer is cut off, or is not HTTP"
    page = read_page(body) if status == 200 else Failure.of_status(status)
    if isinstance(page, Failure):
        return 0, f"no page from the exporter: {page.reason}"
    return len(page.gpus), f"the exporter's page has {counted(len(page.gpus), 'GPU')}"


def _get(url: str, access: Access, timeout: float) -> tuple[int, bytes]:
    """Send a GET with the standard library, because aiohttp is slow to import."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=timeout)) as connection:
        connection.connect()
        if parts.scheme == "https":
            tls, name = access.tls or tls_context(None, None, None), access.server_name
            connection.sock = tls.wrap_socket(
                connection.sock, server_hostname=name or parts.hostname
            )
        path = quote(f"{parts.path}?{parts.query}".removesuffix("?"), safe="/?&=%+,:")
        connection.request("GET", path, headers=dict(access.headers))
        with connection.getresponse() as response:
            body = response.read(MAX_BYTES + 1)
            if response.length and len(body) <= MAX_BYTES:
                raise IncompleteRead(body)
            return response.status, body
