"""Scrapes after the first: on a kept connection, over TLS, and by host name."""

import asyncio
import socket
import ssl
import time

import aiohttp
import pytest
import trustme

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import RequestError, open_http
from tests.support.servers import always

KEPT = b"HTTP/1.1 200 OK\r\nContent-Length: 40000\r\n\r\n" + b"x" * 40000


def keeping(answers, then=lambda _: None):
    """A server that answers this many requests on each connection."""

    def handler(_request, connection):
        connection.sendall(KEPT)
        for _ in range(answers - 1):
            if connection.recv(65536):
                connection.sendall(KEPT)
        then(connection)

    return handler


def poll(url, times, access=None, most_kept=1, between=lambda: None):
    async def main():
        async with open_http(2, most_kept=most_kept) as http:
            for _ in range(times):
                assert len((await http.poll(url, access or Access())).body) == 40000
                between()

    asyncio.run(main())


def certified(authority, name="localhost"):
    authority.issue_cert(name).configure_cert(server := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    return server


def trusting(authority):
    authority.configure_trust(client := ssl.create_default_context())
    return Access(client)


@pytest.mark.parametrize(("most_kept", "connections"), [(1, 2), (0, 6)])
def test_a_connection_is_kept_if_there_is_room(serve, most_kept, connections):
    server = serve(keeping(9))
    poll(server.url, 6, most_kept=most_kept)
    assert len(server.requests) == connections


@pytest.mark.parametrize("then", [lambda _: None, lambda it: [it.recv(999) for _ in range(2)]])
def test_a_connection_that_is_closed_or_dropped_is_no_failure_and_is_not_kept_again(serve, then):
    server = serve(keeping(1, then))
    poll(server.url, 5)
    assert "Connection: close" not in server.requests[1]
    assert "Connection: close" in server.requests[-1]


def test_tls_by_host_name(serve):
    server = serve(keeping(9), tls=certified(authority := trustme.CA()))
    poll(f"https://localhost:{server.port}/metrics", 6, trusting(authority))
    assert len(server.requests) == 2


@pytest.mark.parametrize(("is_trusted", "name"), [(False, "localhost"), (True, "other.test")])
def test_each_new_connection_verifies_the_certificate(serve, is_trusted, name):
    server = serve(always(b"x" * 40000), tls=certified(authority := trustme.CA()))
    wrong = certified(authority if is_trusted else trustme.CA(), name)

    def swap():
        server.tls = wrong if len(server.requests) == 2 else server.tls

    with pytest.raises(RequestError, match="TLS failed"):
        poll(f"https://localhost:{server.port}/metrics", 3, trusting(authority), between=swap)
    assert len(server.requests) == 2


def test_a_name_that_has_moved_ends_a_kept_connection(serve, monkeypatch):
    old = serve(keeping(9))
    new = serve(keeping(9), host="127.0.0.2", port=old.port)
    now, lookup = ["127.0.0.1"], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *args, **more: lookup(now[0], *args, **more)
    )

    async def main():
        loop, url = asyncio.get_running_loop(), f"http://node.test:{old.port}/metrics"
        async with open_http(5, most_kept=1) as http:
            for _ in range(3):
                await http.poll(url, Access())
            now[0] = "127.0.0.2"
            # The second clock is that of aiohttp's own cache of names.
            for owner, clock in ((loop, "time"), (aiohttp.connector, "monotonic")):
                monkeypatch.setattr(owner, clock, lambda: time.monotonic() + 61)
            await http.poll(url, Access())

    asyncio.run(main())
    assert (len(old.requests), len(new.requests)) == (2, 1)
