import asyncio
import gzip
import socket
import threading

import pytest

from gpuvigil.clients.access import Access, bearer_auth
from gpuvigil.clients.exporter import scrape
from gpuvigil.clients.http import open_http
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support import servers
from tests.support.servers import always, live, response

PAGE = render_page(gpus_of("a"), 0)
TOKEN = Access(headers=bearer_auth("s3cret"))


def scrape_all(urls, access=None, timeout=20):
    async def main():
        async with open_http(timeout) as http:
            return await asyncio.gather(*(scrape(http, url, access or Access()) for url in urls))

    return asyncio.run(main())


def scrape_one(url, *args, **kwargs):
    return scrape_all([url], *args, **kwargs)[0]


BAD_ANSWERS = {
    "500": (always(b"collector failed\n", 500), "exporter-down", "HTTP 500: collector failed"),
    "hangs up": (lambda *_: None, "exporter-down", "closed without an answer"),
    "cut": (lambda *_: response(PAGE)[:-999], "exporter-hung", "cut off"),
    "401": (always(status=401), "no-access", "HTTP 401"),
    "429": (always(status=429), "no-access", "HTTP 429"),
    "needs TLS": (
        always(b"Client sent an HTTP request to an HTTPS server.", 400),
        "no-access",
        "TLS",
    ),
    "404": (always(status=404), "not-metrics", "HTTP 404"),
    "HTML": (always(b"<html>Sign in</html>"), "not-metrics", "HTML"),
    "ssh": (lambda *_: b"SSH-2.0-OpenSSH_9.2\r\n", "not-metrics", "not HTTP"),
    "endless": (servers.endless, "not-metrics", "limit of 32 MiB"),
    "loop": (always(status=302, headers="Location: /again\r\n"), "not-metrics", "redirect loop"),
    "bad redirect": (always(status=302, headers="Location: //[\r\n"), "not-metrics", "not valid"),
}


@pytest.mark.parametrize("case", BAD_ANSWERS)
def test_a_bad_answer_is_named(serve, case):
    handler, code, cause = BAD_ANSWERS[case]
    failure = scrape_one(serve(handler).url)
    assert failure.code == code
    assert cause in failure.reason


@pytest.mark.parametrize(
    ("handler", "cause"), [(servers.silent, "no answer"), (servers.trickling, "only a part")]
)
def test_the_deadline_is_total(serve, handler, cause):
    failure = scrape_one(serve(handler).url, timeout=1)
    assert failure.code == "exporter-hung"
    assert cause in failure.reason


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_refused(host):
    failure = scrape_one(f"http://{host}:{servers.closed_port()}/metrics")
    assert (failure.code, failure.reason) == ("exporter-down", "connection refused")


def test_a_connection_that_never_opens_is_no_hang():
    # Once a listener's backlog is full, the kernel drops new connections as a firewall would.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        failure = scrape_one(f"http://127.0.0.1:{listener.getsockname()[1]}/", timeout=0.5)
    assert (failure.code, failure.reason) == ("no-access", "no connection within 500ms")


@pytest.mark.parametrize("case", [*BAD_ANSWERS, "silent", "large", "chunked"])
def test_the_fast_way_after_a_good_answer_gives_the_same(serve, case):
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
    others = {
        "silent": servers.silent,
        "large": always(PAGE * 9),
        "chunked": lambda *_: chunked % (len(PAGE), PAGE),
    }
    handler = others.get(case) or BAD_ANSWERS[case][0]
    server = serve(lambda *args: response(PAGE) if len(server.requests) < 3 else handler(*args))

    async def main():
        async with open_http(1 if case == "silent" else 20) as http:
            return [await scrape(http, server.url, TOKEN) for _ in range(4)]

    first, fast, changed, slow = asyncio.run(main())
    assert first == fast
    assert server.requests[1].splitlines()[2].startswith("User-Agent"), "it was not aiohttp"
    assert "Bearer s3cret" in server.requests[1]
    assert getattr(changed, "code", changed) == getattr(slow, "code", slow)


def test_gzip(serve):
    server = serve(always(gzip.compress(PAGE), headers="Content-Encoding: gzip\r\n"))
    assert len(scrape_one(server.url).gpus) == 8
    assert "Accept-Encoding: gzip" in server.requests[0]


def test_large_pages_that_overfill_the_shared_buffer_all_arrive(serve):
    server = serve(always(PAGE + b"#" * (12 << 20) + b"\n"))
    assert [len(page.gpus) for page in scrape_all([server.url] * 6)] == [8] * 6


def test_large_pages_that_stall_hold_no_other_page_up(serve):
    body, sent, done = PAGE + b"#" * (3 << 20) + b"\n", threading.Semaphore(0), threading.Event()

    def stalling(_, connection):
        connection.sendall(response(body)[:-9])
        sent.release()
        done.wait(150)

    async def main():
        async with open_http(150) as http, asyncio.TaskGroup() as tasks:
            stalled = [tasks.create_task(scrape(http, slow.url, Access())) for _ in range(20)]
            for _ in stalled:
                assert await asyncio.to_thread(sent.acquire, timeout=60)
            page = await scrape(http, quick.url, Access())
            waiting = sum(not task.done() for task in stalled)
            done.set()
        return len(page.gpus), waiting

    slow, quick = serve(stalling), serve(always(body))
    assert asyncio.run(main()) == (8, 20)


def moved(request, _):
    return response(PAGE) if "/new" in request else response(b"", 301, "Location: /new\r\n")


def test_a_redirect_on_the_same_server_is_followed(serve):
    assert len(scrape_one(serve(moved).url).gpus) == 8


def test_credentials_follow_no_redirect(serve):
    server = serve(moved)
    assert "/new, which is not followed" in scrape_one(server.url, TOKEN).reason
    assert len(server.requests) == 1


def test_a_redirect_to_another_server_is_not_followed(serve):
    other = serve(live())
    first = serve(always(status=307, headers=f"Location: {other.url}\r\n"))
    assert other.url in scrape_one(first.url).reason
    assert other.requests == []
