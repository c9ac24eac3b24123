"""An audit of 2,000 nodes on a real API server, with three of the operator's pods on each."""

import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from bench.fleet import simulated_fleet
from bench.measure import Goal, audit
from gpuvigil.platforms.kubernetes.client.api import PAGE_SIZE
from tests.support.kubernetes import manifests
from tests.support.kubernetes.control_plane import control_plane

NODES = 2000
PODS = f"/api/v1/namespaces/{manifests.NAMESPACE}/pods"
# Nodes, exporters with hostengines and drivers, and drivers again; then three empty lists.
LISTED = (NODES, 3 * NODES, NODES, 0, 0, 0)


def add_node(plane, number, address):
    """About as large as real objects, which list every image and each CPU flag."""
    name = f"node-{number}"
    flags = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{n}": "true" for n in range(100)}
    node = manifests.node(name, manifests.operator_labels() | flags)
    node["status"]["images"] = [{"names": [f"image-{n}@sha256:{n:064}"]} for n in range(50)]
    plane.call("POST", "/api/v1/nodes", node)
    for daemon_set in manifests.operator_daemon_sets()[:3]:
        pod = daemon_set["spec"]["template"]
        pod_name = pod["metadata"]["name"] = f"{daemon_set['metadata']['name']}-{number}"
        container = pod["spec"]["containers"][0]
        if "exporter" in pod_name:
            container["args"] = ["-a", f":{address[1]}", "-c", "30000"]
        pod["spec"] |= {"nodeName": name, "automountServiceAccountToken": False}
        plane.call("POST", PODS, pod)
        running = manifests.running(datetime.now(UTC) - timedelta(days=1))
        status = {"phase": "Running", "podIP": address[0]}
        status["containerStatuses"] = [{"name": container["name"], **running}]
        plane.call("PATCH", f"{PODS}/{pod_name}/status", {"status": status})


@contextmanager
def large_cluster(has_check_fields=False):
    """The control plane, and the addresses of its nodes' exporters."""
    with (
        simulated_fleet(NODES, has_check_fields) as addresses,
        tempfile.TemporaryDirectory() as folder,
        control_plane(folder, api_only=True) as plane,
    ):
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": manifests.NAMESPACE}})
        plane.kubectl("-n", manifests.NAMESPACE, "create", "serviceaccount", "default")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add_node, [plane] * NODES, range(NODES), addresses))
        yield plane, addresses


def run():
    with large_cluster() as (plane, _):
        before = plane.requests_served(["LIST"])
        cost = audit("--kubeconfig", plane.kubeconfig, "--via=direct")
        after = plane.requests_served(["LIST"])
    assert cost.report["gpus"]["fresh"] == 8 * NODES, cost.report["headline"]
    lists = sum(after[it] - before.get(it, 0) for it in ("nodes", "pods", "resourceslices"))
    pages = sum(math.ceil(size / PAGE_SIZE) or 1 for size in LISTED)
    print(f"  {NODES:,} nodes: {cost}")
    yield Goal("MiB", cost.mib, at_most=250)
    yield Goal(f"list calls, at {PAGE_SIZE} objects a page", lists, at_most=pages)
