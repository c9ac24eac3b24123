"""GPU nodes on the real control plane, with an agent's pod and the DRA driver's slices."""

import json
from datetime import UTC, datetime, timedelta

from tests.support.kubernetes import manifests
from tests.support.kubernetes.control_plane import SLICES

DRA = "/apis/resource.k8s.io/v1"
RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
AGENT_LABELS = {"app.kubernetes.io/name": "gpuvigil", "app.kubernetes.io/component": "agent"}
GPU_NODE = {"nvidia.com/gpu.present": "true"}


def add_node(plane, name, labels=None, capacity=None):
    plane.call("POST", "/api/v1/nodes", manifests.node(name, GPU_NODE | (labels or {}), capacity))
    # Admission puts a not-ready taint on each new node.
    plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})


def add_agent_pod(plane, node, address, namespace="default"):
    add_running_pod(plane, node, f"gpuvigil-agent-{node}", AGENT_LABELS, address, namespace)


def add_running_pod(plane, node, name, labels, address, namespace="default", args=()):
    """Its address is that of a server which the caller runs."""
    host, port = address
    container = {
        "name": "main",
        "image": "any",
        "args": args,
        "ports": [{"name": "metrics", "containerPort": port}],
    }
    pods = f"/api/v1/namespaces/{namespace}/pods"
    spec = {"nodeName": node, "containers": [container], "automountServiceAccountToken": False}
    plane.call("POST", pods, {"metadata": {"name": name, "labels": labels}, "spec": spec})
    running = manifests.running(datetime.now(UTC) - timedelta(hours=1))
    status = {
        "phase": "Running",
        "podIP": host,
        "containerStatuses": [{"name": "main", **running}],
    }
    plane.call("PATCH", f"{pods}/{name}/status", {"status": status})


def devices_of(uuids, mig=None):
    """Named by minor, which runs the other way. `mig` has the MIG UUIDs of GPUs by index."""
    devices = []
    for index, uuid in enumerate(uuids):
        minor = len(uuids) - 1 - index
        for start, instance in enumerate((mig or {}).get(index, ())):
            devices.append(manifests.device(f"{minor}-mig-1g10gb-19-{start}", uuid, "mig"))
            devices[-1]["attributes"]["uuid"] = {"string": instance}
        if index not in (mig or {}):
            devices.append(manifests.device(minor, uuid))
    return devices


def publish(plane, node, devices, generation=1):
    plane.call("POST", SLICES, manifests.resource_slice(node, devices, generation))


def taints(plane):
    """Each rule as its pool, its device and its taint."""
    specs = (rule["spec"] for rule in plane.items(RULES))
    return sorted(
        (it["deviceSelector"]["pool"], it["deviceSelector"]["device"], _spelled(it["taint"]))
        for it in specs
    )


def cordoned(plane):
    nodes = plane.items("/api/v1/nodes")
    return sorted(node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable"))


def gpu_health(plane, node):
    conditions = plane.call("GET", f"/api/v1/nodes/{node}")["status"]["conditions"]
    return next((it["status"] for it in conditions if it["type"] == "GPUHealthy"), None)


def add_workload(plane, name, uuids=None, namespace="default", labels=None, spec=None, **request):
    """A pod with a claim on one device: any, or one of those with these UUIDs."""
    wish = {"deviceClassName": "gpu.nvidia.com", **request}
    if uuids:
        among = f"device.attributes['gpu.nvidia.com'].uuid in {json.dumps(uuids)}"
        wish["selectors"] = [{"cel": {"expression": among}}]
    claim = {
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": wish}]}},
    }
    plane.call("POST", f"{DRA}/namespaces/{namespace}/resourceclaims", claim)
    container = {"name": "main", "image": "work", "resources": {"claims": [{"name": "gpu"}]}}
    spec = (spec or {}) | {
        "containers": [container],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
    }
    pod = {"metadata": {"name": name, "labels": labels or {}}, "spec": spec}
    plane.call("POST", f"/api/v1/namespaces/{namespace}/pods", pod)


def placement(plane, name):
    """The device that the pod was given, "refused", or None while the scheduler has not tried."""
    pod = plane.call("GET", f"/api/v1/namespaces/default/pods/{name}")
    if "deletionTimestamp" in pod["metadata"]:
        return "evicted"
    if pod["spec"].get("nodeName"):
        claim = plane.call("GET", f"{DRA}/namespaces/default/resourceclaims/{name}")
        return claim["status"]["allocation"]["devices"]["results"][0]["device"]
    tried = (it.get("message", "") for it in pod["status"].get("conditions", ()))
    return (
        "refused" if any("cannot allocate" in it or "unschedulable" in it for it in tried) else None
    )


def clear(plane):
    plane.clear()
    plane.call("DELETE", RULES)
    plane.call("DELETE", f"{DRA}/namespaces/default/resourceclaims")


def _spelled(taint):
    return f"{taint['key']}={taint.get('value', '')}".removesuffix("=") + f":{taint['effect']}"
