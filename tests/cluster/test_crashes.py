"""A repair that is cut at an exact request, by a proxy in front of the real API server."""

import json
import re
import ssl
import threading
import urllib.error
import urllib.request
from contextlib import suppress

import pytest

from tests.support import servers
from tests.support.kubernetes import manifests
from tests.support.simulation import deafen
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("crashes"), pytest.mark.slow]

FAST = ("--via=direct", "--grace=2s", "--repair", "--lease-duration=3s")
IN_ORDER = [("a", "hostengine"), ("a", "exporter")]


class Proxy:
    """Calls `before` and `after` with each request's method and path. Its watches stay silent."""

    def __init__(self, plane, serve):
        self.before = self.after = lambda method, path: None
        self._plane = plane
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=plane.ca_file))
        self._opener = urllib.request.build_opener(tls)
        address = f"http://{serve(self._answer).target}"
        self.kubeconfig = plane.kubeconfig_for({}, "proxied", server=address)

    def _answer(self, request, connection):
        if not request:
            return None
        head, _, body = request.encode("latin-1").partition(b"\r\n\r\n")
        method, path, _ = head.decode().split(" ", 2)
        if "watch=true" in path:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            return servers.silent(request, connection)
        headers = dict(re.findall(r"\n(Content-\w+): (.*?)\r?$", head.decode(), re.MULTILINE))
        while len(body) < int(headers.get("Content-Length", 0)):
            body += connection.recv(65536)
        if self.before(method, path):
            return None
        headers["Authorization"] = f"Bearer {self._plane.token}"
        forward = urllib.request.Request(
            self._plane.server + path, body or None, headers, method=method
        )
        try:
            upstream = self._opener.open(forward)
        except urllib.error.HTTPError as error:
            upstream = error
        with upstream:
            answer = servers.response(upstream.read(), upstream.status)
        self.after(method, path)
        return answer


@pytest.fixture
def proxy(plane, serve):
    return Proxy(plane, serve)


@pytest.fixture
def deaf(kubelet):
    host = kubelet.add_node("a")
    kubelet.install(manifests.operator_daemon_sets())
    deafen(host)


def is_a_write_of_the_repair(method, path):
    return method == "DELETE" or (method == "PATCH" and "gpuvigil-ledger" in path)


def outcomes(plane):
    with suppress(OSError):
        found = plane.call("GET", "/api/v1/namespaces/default/configmaps/gpuvigil-ledger")
        return [it.get("outcome") for it in json.loads(found["data"]["ledger.json"])["attempts"]]


def test_kill_9_after_every_write_neither_repeats_nor_skips(plane, kubelet, deaf, proxy, watch):
    killed, writes = threading.Event(), []

    def kill(method, path):
        if is_a_write_of_the_repair(method, path):
            watcher.process.kill()
            writes.append(method)
            killed.set()

    proxy.after = kill
    while outcomes(plane) != ["cured"]:
        assert len(writes) < 12
        killed.clear()
        watcher = watch("--kubeconfig", proxy.kubeconfig, *FAST)
        assert killed.wait(60)
    assert kubelet.deletions == IN_ORDER
    # The plan; each deletion, and its record; the step between them; the outcome.
    assert writes.count("DELETE") == 2
    assert len(writes) >= 7


def test_a_standby_finishes_what_the_leader_began(plane, kubelet, deaf, proxy, watch):
    def kill(method, _path):
        if method == "DELETE":
            leader.process.kill()

    proxy.after = kill
    leader = watch("--kubeconfig", proxy.kubeconfig, *FAST)
    eventually(lambda: "is the leader" in leader.log)
    standby = watch("--kubeconfig", plane.kubeconfig, *FAST)
    standby.wait_for(action="cured")
    assert "standby" in standby.log
    assert (kubelet.deletions, outcomes(plane)) == (IN_ORDER, ["cured"])
    assert [it["action"] for it in standby.events(event="acted")] == ["restart-exporter", "cured"]


def test_a_pod_that_was_replaced_after_the_decision_is_spared(plane, kubelet, proxy, watch):
    host = kubelet.add_node("a")
    kubelet.install(manifests.operator_daemon_sets())
    host.exporter.gpus = []
    successors = []

    def replace_under_its_name(method, path):
        if method == "DELETE":
            old = plane.call("GET", path)
            plane.call("DELETE", path)
            eventually(
                lambda: (
                    (kubelet.pod("a", "exporter") or old)["metadata"]["uid"]
                    != old["metadata"]["uid"]
                )
            )
            twin = {
                "metadata": {"name": old["metadata"]["name"]},
                "spec": {"containers": [manifests.exporter_container()], "schedulerName": "none"},
            }
            twin["metadata"]["labels"] = {"app": "twin"}
            plane.call("POST", path.rpartition("/")[0], twin)
            successors.append(path)

    proxy.before = replace_under_its_name
    watcher = watch("--kubeconfig", proxy.kubeconfig, *FAST)
    watcher.wait_for(action="cured")
    (successor,) = successors
    assert "deletionTimestamp" not in plane.call("GET", successor)["metadata"]
    assert (kubelet.deletions, watcher.events(action="restart-exporter")) == (
        [("a", "exporter")],
        [],
    )


def test_a_watch_that_goes_silent_is_replaced_by_a_list(plane, kubelet, proxy, watch):
    kubelet.add_node("a")
    watcher = watch("--kubeconfig", proxy.kubeconfig, "--via=direct", "--timeout=2s")
    eventually(lambda: watcher.states() == {"a": "blind"})
    plane.label("a", {"gpuvigil/exclude": "true"})
    eventually(lambda: watcher.states() == {"a": "excluded"})
