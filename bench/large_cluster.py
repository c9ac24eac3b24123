"""A real API server with thousands of GPU nodes, and the GPU Operator's pods on each.

The first node is created through the API. The others are copies that go straight into etcd, which
is a hundred times as fast.
"""

import base64
import http.client
import json
import re
import tempfile
import uuid
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

from bench.fleet import host_of, name_of, simulated_fleet, uuids_of
from tests.support.kubernetes import dra, manifests
from tests.support.kubernetes.control_plane import SLICES, control_plane
from tests.support.waiting import eventually

PODS = f"/api/v1/namespaces/{manifests.NAMESPACE}/pods"
_KEYS = {"/api/v1/nodes": "minions", "/api/v1/pods": "pods", SLICES: "resourceslices"}
_IN_A_TRANSACTION = 50


@contextmanager
def large_cluster(size, with_agents=False, **settings):
    """Yield the control plane and the fleet. With agents, the GPUs are handed out by DRA."""
    with (
        simulated_fleet(size, **settings) as fleet,
        tempfile.TemporaryDirectory() as folder,
        control_plane(folder, api_only=True) as plane,
    ):
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": manifests.NAMESPACE}})
        for namespace in (manifests.NAMESPACE, "default"):
            plane.kubectl("-n", namespace, "create", "serviceaccount", "default")
        _add_first_node(plane, fleet.port, with_agents, images=50 if size <= 2000 else 0)
        for path, key in _KEYS.items():
            _copy(plane, path, key, size)
        yield plane, fleet


def _add_first_node(plane, port, with_agents, images):
    """About as large as real objects, which list each CPU flag and every image."""
    name, ip = name_of(0), host_of(0)
    flags = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{n}": "true" for n in range(100)}
    capacity = {"capacity": {}} if with_agents else {}
    node = manifests.node(name, manifests.operator_labels() | flags, **capacity)
    node["status"]["images"] = [{"names": [f"image-{n}@sha256:{n:064}"]} for n in range(images)]
    plane.call("POST", "/api/v1/nodes", node)
    for daemon_set in manifests.operator_daemon_sets()[:3]:
        pod = daemon_set["spec"]["template"]
        pod_name = pod["metadata"]["name"] = f"{daemon_set['metadata']['name']}-{name[-14:]}"
        container = pod["spec"]["containers"][0]
        if "exporter" in pod_name:
            container["args"] = ["-a", f":{port}", "-c", "30000"]
        pod["spec"] |= {"nodeName": name, "automountServiceAccountToken": False}
        plane.call("POST", PODS, pod)
        running = manifests.running(datetime.now(UTC) - timedelta(days=1))
        status = {"phase": "Running", "podIP": ip}
        status["containerStatuses"] = [{"name": container["name"], **running}]
        plane.call("PATCH", f"{PODS}/{pod_name}/status", {"status": status})
    if with_agents:
        dra.add_running_pod(plane, name, f"agent-{name[-14:]}", dra.AGENT_LABELS, (ip, port))
        dra.publish(plane, name, dra.devices_of(uuids_of(0)))


def _copy(plane, path, key, size):
    command = (plane.folder / "pids/etcd.command").read_text()
    address = re.search(r"--listen-client-urls\0http://([^\0]+)", command)[1]
    listing = plane.call("GET", path)
    kind = {"apiVersion": listing["apiVersion"], "kind": listing["kind"].removesuffix("List")}
    with closing(http.client.HTTPConnection(address)) as etcd:
        for first in listing["items"]:
            meta = first["metadata"]
            del meta["resourceVersion"]
            place = "/".join(filter(None, ("/registry", key, meta.get("namespace"), meta["name"])))
            texts = place, json.dumps(first | kind)
            for start in range(1, size, _IN_A_TRANSACTION):
                numbers = range(start, min(start + _IN_A_TRANSACTION, size))
                puts = [{"requestPut": _put(texts, meta["uid"], number)} for number in numbers]
                etcd.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
                assert b'"succeeded":true' in (answer := etcd.getresponse().read()), answer
    wanted = size * len(listing["items"])
    eventually(lambda: wanted < 2 or _count(plane, path) == wanted, 300)


def _put(texts, uid, number):
    changes = {
        name_of(0)[-14:]: name_of(number)[-14:],
        f'"{host_of(0)}"': f'"{host_of(number)}"',
        "GPU-00000000": f"GPU-{number:08x}",
        uid: str(uuid.uuid4()),
    }
    for old, new in changes.items():
        texts = [it.replace(old, new) for it in texts]
    key, value = (base64.b64encode(it.encode()).decode() for it in texts)
    return {"key": key, "value": value}


def _count(plane, path):
    try:
        return plane.call("GET", f"{path}?limit=1")["metadata"].get("remainingItemCount", 0) + 1
    except OSError:
        return 0
