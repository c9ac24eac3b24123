"""What a real API server does only under a load or an age that tests cannot reach."""

import asyncio
import json
from pathlib import Path

import pytest

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Reply, open_http
from gpuvigil.core.errors import InputError
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.client.credentials import Credentials
from gpuvigil.platforms.kubernetes.client.kubeconfig import (
    Kubeconfig,
    Server,
    User,
    load_kubeconfig,
)
from gpuvigil.platforms.kubernetes.discovery.listing import NODES
from gpuvigil.platforms.kubernetes.discovery.pod_client import PodClient
from gpuvigil.platforms.kubernetes.state.store import ConfigMapStore
from gpuvigil.storage.ledger_client import LedgerClient
from tests.support.clock import on_virtual_clock
from tests.support.kubernetes.facts import inventory_of, pod
from tests.support.kubernetes.manifests import exporter_container, node
from tests.support.servers import closed_port


class ScriptedHttp:
    def __init__(self, *replies):
        self.replies, self.urls = iter(replies), []

    async def request(self, url, *_):
        self.urls.append(url)
        return next(self.replies)


def reply(status, body=None, **headers):
    return Reply(status, headers, bytearray(json.dumps(body or {"kind": "Status"}).encode()))


def page(name, more=""):
    return reply(200, {"metadata": {"continue": more}, "items": [node(name)]})


def list_nodes(http):
    api = Api(http, "http://127.0.0.1", Credentials(Kubeconfig(Server("http://127.0.0.1"), User())))
    nodes, took = on_virtual_clock(NODES.list(api))
    return [each.name for each in nodes], took


def test_429_is_waited_out_as_asked():
    http = ScriptedHttp(reply(429, **{"Retry-After": "3"}), reply(429), page("a"))
    assert list_nodes(http) == (["a"], 4)


def test_the_ledgers_clock_is_the_api_servers_and_is_set_once():
    dates = ("Sat, 01 Jan 2000 00:00:00 GMT", "Sun, 02 Jan 2000 00:00:00 GMT", "soon")
    http = ScriptedHttp(*(reply(404, Date=date) for date in dates))
    api = Api(http, "http://127.0.0.1", Credentials(Kubeconfig(Server("http://127.0.0.1"), User())))
    ledger_client = LedgerClient(ConfigMapStore(api, "default"))
    for _ in dates:
        on_virtual_clock(ledger_client.read())
    assert ledger_client.clock() == pytest.approx(946_684_800, abs=600)
    assert api.now() == pytest.approx(946_684_800 + 86_400, abs=600)


def test_429_for_ever_ends():
    with pytest.raises(ApiError, match="HTTP 429"):
        list_nodes(ScriptedHttp(*[reply(429)] * 6))


def test_an_expired_page_token_starts_the_list_again():
    http = ScriptedHttp(page("gone", "1"), reply(410), page("a", "2"), page("b"))
    assert list_nodes(http)[0] == ["a", "b"]
    assert ["continue" in url for url in http.urls] == [False, True, False, True]


@pytest.mark.parametrize(
    ("probe", "code"), [({}, "exporter-down"), ({"tcpSocket": {"port": "metrics"}}, "no-access")]
)
def test_a_port_that_refuses_only_us_is_no_fault_of_the_exporter(probe, code):
    _, stacks = inventory_of(node("a"), pod(container=exporter_container(readinessProbe=probe)))

    async def scrape():
        async with open_http(10) as http:
            pod_client = PodClient(None, http, Access(), direct=True)
            return await pod_client.scrape(stacks["a"], f"http://127.0.0.1:{closed_port()}/metrics")

    assert asyncio.run(scrape()).code == code


CONTEXT = "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("users:\n- token: s3cret\n  : [", "not valid YAML at line 3"),
        ("just words", "is not a kubeconfig"),
        ("", "no current context"),
        ("current-context: c\ncontexts: [{name: d}]", "no context named c; it has d"),
        (CONTEXT, "no cluster named k"),
        (CONTEXT + "clusters: [{name: k, cluster: {}}]", "missing required field `server`"),
        (CONTEXT + "clusters: [{name: k, cluster: {server: 'ftp://a'}}]", "not a plain http"),
        (CONTEXT + "clusters: [{name: k, cluster: {server: a}}]", "no user named u"),
    ],
)
def test_a_broken_kubeconfig_is_named(text, cause):
    Path("config").write_text(text)
    with pytest.raises(InputError, match=cause) as error:
        load_kubeconfig(Path("config"), None, {})
    assert "s3cret" not in str(error.value)
