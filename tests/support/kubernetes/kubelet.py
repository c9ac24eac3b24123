"""A simulated kubelet for every node: it runs pods as simulated servers, and serves their logs."""

import asyncio
import os
import ssl
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from itertools import count

import trustme
from aiohttp import web

from gpuvigil.sim.exporter import serving
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from tests.support.background import Background
from tests.support.kubernetes import manifests
from tests.support.kubernetes.dra import AGENT_LABELS
from tests.support.waiting import eventually

_ADDRESSES = count(1)


def role_of(pod):
    app = pod["metadata"]["labels"].get("app", "")
    return next((role for role in ("exporter", "driver") if role in app), "hostengine")


class Kubelet(Background):
    def __init__(self, plane, network=None):
        self.plane = plane
        # All of 127/8 is loopback. Each test process takes a part of its own.
        self.network = network or f"127.{1 + os.getpid() % 250}"
        self.hosts = {}
        self.statuses = {}
        """By node and role: a container status to report in place of running the container."""
        self.deletions = []
        """The node and role of each pod that was asked to stop, in order."""
        self.held = set()
        """Roles whose pods neither stop nor start for now."""
        self.backdate = timedelta(hours=1)
        self._running = {}
        self._stopping = set()

    def __enter__(self):
        super().__enter__()
        self.run(self._start())
        self._servers.push_async_callback(self._stop)
        return self

    def add_node(self, name, gpus=None, **fields):
        host = self.hosts[name] = SimHost(name, gpus_of(name) if gpus is None else gpus, 0.25)
        node = manifests.node(name, **fields)
        node["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": self._port}}
        self.plane.call("POST", "/api/v1/nodes", node)
        # Admission puts a not-ready taint on each new node.
        self.plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
        return host

    def install(self, daemon_sets):
        """Returns once each of their pods has a status."""
        path = f"/apis/apps/v1/namespaces/{manifests.NAMESPACE}/daemonsets"
        nodes = [node["metadata"].get("labels", {}) for node in self.plane.items("/api/v1/nodes")]
        wanted = len(self._running)
        for daemon_set in daemon_sets:
            self.plane.call("POST", path, daemon_set)
            selector = daemon_set["spec"]["template"]["spec"]["nodeSelector"]
            wanted += sum(selector.items() <= labels.items() for labels in nodes)
        eventually(lambda: self._task.done() or len(self._running) >= wanted)
        assert not self._task.done(), self._task.exception()
        self.backdate = timedelta()

    def pod(self, node, role):
        pods = self.plane.items(f"/api/v1/pods?fieldSelector=spec.nodeName={node}")
        return next((pod for pod in pods if role_of(pod) == role), None)

    async def _api(self, *args):
        return await asyncio.to_thread(self.plane.call, *args)

    async def _start(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
        self._logs = web.ServerRunner(web.Server(self._serve_log), shutdown_timeout=0.1)
        await self._logs.setup()
        await web.TCPSite(self._logs, "127.0.0.1", 0, ssl_context=tls).start()
        self._port = self._logs.addresses[0][1]
        self._task = asyncio.create_task(self._sync_for_ever())

    async def _stop(self):
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task
        for _, servers in self._running.values():
            await servers.aclose()
        await self._logs.cleanup()

    def set_status(self, node, role, status):
        pod = self.pod(node, role)
        path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"
        body = _pod_status(pod, pod["status"]["podIP"], status, datetime.now(UTC))
        self.plane.call("PATCH", f"{path}/status", body)

    async def _serve_log(self, request):
        name = request.path.split("/")[3]
        pod = next(pod for pod, _ in self._running.values() if pod["metadata"]["name"] == name)
        return web.Response(
            text=getattr(self.hosts[pod["spec"]["nodeName"]], f"{role_of(pod)}_log", "")
        )

    async def _sync_for_ever(self):
        while True:
            with suppress(OSError):
                for pod in (await self._api("GET", "/api/v1/pods"))["items"]:
                    # Whoever makes an agent's pod runs it, too.
                    if pod["metadata"].get("labels") != AGENT_LABELS:
                        await self._sync(pod)
            await asyncio.sleep(0.2)

    async def _sync(self, pod):
        meta, host = pod["metadata"], self.hosts.get(pod["spec"].get("nodeName"))
        path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}"
        if "deletionTimestamp" in meta and meta["uid"] not in self._stopping:
            assert meta["deletionGracePeriodSeconds"] == 30, "a pod was deleted by force"
            self._stopping.add(meta["uid"])
            self.deletions.append((pod["spec"].get("nodeName"), role_of(pod)))
        if role_of(pod) in self.held:
            return
        if "deletionTimestamp" in meta:
            if meta["uid"] in self._running:
                await self._running.pop(meta["uid"])[1].aclose()
            await self._api("DELETE", path, {"gracePeriodSeconds": 0})
        elif host and meta["uid"] not in self._running and self._can_start(pod, host):
            number = next(_ADDRESSES)
            ip = f"{self.network}.{number // 250 + 1}.{number % 250 + 1}"
            since = datetime.now(UTC) - self.backdate
            status = self.statuses.get((host.name, role_of(pod))) or manifests.running(since)
            servers = AsyncExitStack()
            if "running" in status["state"]:
                await self._run(pod, host, ip, servers)
            try:
                await self._api("PATCH", f"{path}/status", _pod_status(pod, ip, status, since))
            finally:
                self._running[meta["uid"]] = pod, servers

    def _can_start(self, pod, host):
        """An exporter exits until it reaches its hostengine."""
        engines = [it for it, _ in self._running.values() if role_of(it) == "hostengine"]
        has_engine = any(it["spec"]["nodeName"] == host.name for it in engines)
        return has_engine or not _is_remote(pod)

    async def _run(self, pod, host, ip, servers):
        role = role_of(pod)
        if role == "hostengine":
            host.start_hostengine()
            host.hostengine.address = ip, 5555
            servers.callback((await host.hostengine.listen()).close)
        elif role == "exporter":
            if not _is_remote(pod):
                host.start_hostengine()
            host.start_exporter()
            host.exporter.address = ip, 9400
            await servers.enter_async_context(serving([host.exporter]))


def _is_remote(pod):
    return any("HOSTENGINE" in it["name"] for it in pod["spec"]["containers"][0].get("env", ()))


def _pod_status(pod, ip, status, since):
    container = pod["spec"]["containers"][0]
    named = {"name": container["name"], "image": container["image"], "imageID": "", **status}
    return {
        "status": {
            "phase": "Running",
            "podIP": ip,
            "podIPs": [{"ip": ip}],
            "startTime": manifests.stamp(since),
            "conditions": [{"type": "Ready", "status": str(status["ready"])}],
            "containerStatuses": [named],
        }
    }
