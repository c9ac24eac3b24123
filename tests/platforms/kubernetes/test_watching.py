"""Watch streams and memory sources, against answers in the API's documented forms."""

import asyncio
import json
from contextlib import suppress

import pytest

from gpuvigil.clients.http import open_http
from gpuvigil.core.model.restart_targets import Component, Role
from gpuvigil.platforms.kubernetes.client.api import Api
from gpuvigil.platforms.kubernetes.client.credentials import Credentials
from gpuvigil.platforms.kubernetes.client.informer import Informer
from gpuvigil.platforms.kubernetes.client.kubeconfig import Kubeconfig, Server, User
from gpuvigil.platforms.kubernetes.discovery.listing import NODES
from gpuvigil.platforms.kubernetes.discovery.memory import exporter_memory
from tests.support.kubernetes.facts import ago, inventory_of, node_of, pod
from tests.support.kubernetes.manifests import exporter_container, node, running
from tests.support.servers import response


def with_api(server, use):
    async def main():
        async with open_http(10) as http:
            url = f"http://{server.target}"
            return await use(Api(http, url, Credentials(Kubeconfig(Server(url), User()))))

    return asyncio.run(main())


def lines(*documents):
    return response(b"".join(json.dumps(it).encode() + b"\n" for it in documents))


def test_a_watch_goes_on_from_its_bookmark_and_lists_again_after_410(serve):
    answers = [
        lines({"metadata": {"resourceVersion": "1"}, "items": [node("a"), node("b")]}),
        lines(
            {"type": "DELETED", "object": node("a")},
            {"type": "ADDED", "object": node("c")},
            {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "7"}}},
        ),
        lines({"type": "ERROR", "object": {"kind": "Status", "metadata": {}, "code": 410}}),
        lines({"metadata": {"resourceVersion": "9"}, "items": [node("d")]}),
    ]
    held, informers = [], []
    server = serve(
        lambda *_: held.append(list(informers[0].items or ())) or (answers and answers.pop(0))
    )

    async def follow(api):
        informers.append(Informer(api, lambda: asyncio.sleep(0, NODES), 5))
        task = asyncio.create_task(informers[0].run())
        while len(held) < 5:  # noqa: ASYNC110 - the server is another thread
            await asyncio.sleep(0.05)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    with_api(server, follow)
    assert held[:5] == [[], ["a", "b"], ["b", "c"], ["b", "c"], ["d"]]
    assert "resourceVersion=7" in server.requests[2]
    assert "watch" not in server.requests[3].split()[1]


METRICS = {
    "metadata": {},
    "items": [
        {
            "metadata": {"name": "nvidia-dcgm-exporter-a"},
            "containers": [
                {"name": "sidecar", "usage": {"memory": "1Mi"}},
                {"name": "nvidia-dcgm-exporter", "usage": {"cpu": "12n", "memory": "409600Ki"}},
            ],
        }
    ],
}
KUBELET = (
    b'container_memory_working_set_bytes{container="c",namespace="n",pod="other"} 1 1767225600000\n'
    b'container_memory_working_set_bytes{container="nvidia-dcgm-exporter",namespace="gpu-operator",'
    b'pod="nvidia-dcgm-exporter-a"} 4.194304e+08 1767225600000\n'
)


@pytest.mark.parametrize(
    ("path", "answer", "used"),
    [
        ("/apis/metrics.k8s.io/", lines(METRICS), {"a": 400 << 20}),
        ("/api/v1/nodes/a/proxy/metrics/resource", response(KUBELET), {"a": 400 << 20}),
        ("/nothing", None, {}),
    ],
    ids=["metrics API", "kubelet", "neither"],
)
def test_memory_sources(serve, path, answer, used):
    server = serve(lambda request, _: answer if f" {path}" in request else response(status=403))
    _, stacks = inventory_of(node("a"), pod())
    assert with_api(server, lambda api: exporter_memory(api, [stacks["a"].exporter])) == used


def owned(*args, **fields):
    made = pod(*args, **fields)
    made["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "it", "controller": True}]
    return made


def driver(**since):
    return owned({"app": "nvidia-driver-daemonset"}, {"name": "ctr"}, running(ago(**since)))


@pytest.mark.parametrize(
    ("pods", "why"),
    [
        ([owned()], None),
        ([owned(), driver(minutes=3)], None),
        ([owned(), driver(minutes=1)], "driver-not-ready"),
        ([pod()], "not-restartable"),
        ([owned(namespace="gke-managed-system")], "managed"),
    ],
)
def test_what_forbids_a_deletion(pods, why):
    blocker = node_of(*pods).restart_targets.blocker
    assert (blocker and blocker.why) == why


def test_a_hostengine_on_the_host_needs_the_users_command():
    exporter = owned(container=exporter_container(hostengine="localhost:5555"), hostNetwork=True)
    restart_targets = node_of(exporter).restart_targets
    assert (restart_targets.hostengine_is_separate, restart_targets.component(Role.HOSTENGINE)) == (
        True,
        None,
    )
    command = Component(Role.HOSTENGINE, "ssh")
    assert (
        node_of(exporter, hostengine_service=command).restart_targets.component(Role.HOSTENGINE)
        == command
    )
