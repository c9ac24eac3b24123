"""Objects with the names and labels that the GPU Operator and the DRA driver give them."""

NAMESPACE = "gpu-operator"
DEPLOY = "nvidia.com/gpu.deploy."
H100 = "NVIDIA-H100-80GB-HBM3"
COUNT, PRODUCT = "nvidia.com/gpu.count", "nvidia.com/gpu.product"


def operator_labels(count=8):
    deployed = {DEPLOY + operand: "true" for operand in ("driver", "dcgm", "dcgm-exporter")}
    return {"nvidia.com/gpu.present": "true", COUNT: str(count), PRODUCT: H100, **deployed}


def node(name, labels=None, capacity=None, ready="True", address="127.0.0.1"):
    resources = {"cpu": "8", "memory": "64Gi", "pods": "110", **(capacity or {})}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "uid": name,
            "labels": operator_labels() if labels is None else labels,
        },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": ready}],
            "addresses": [{"type": "InternalIP", "address": address}],
        },
    }


def exporter_container(name="nvidia-dcgm-exporter", hostengine="nvidia-dcgm:5555", **extra):
    env = {"DCGM_EXPORTER_LISTEN": ":9400", "DCGM_EXPORTER_INTERVAL": "500"}
    if hostengine:
        env["DCGM_REMOTE_HOSTENGINE_INFO"] = hostengine
    return {
        "name": name,
        "image": "dcgm-exporter:4.5.3-4.8.2",
        "env": [{"name": key, "value": value} for key, value in env.items()],
        "ports": [{"name": "metrics", "containerPort": 9400}],
        **extra,
    }


def daemon_set(name, suffix, container, labels=None, **spec):
    labels = {"app": name, **(labels or {})}
    spec = {"nodeSelector": {DEPLOY + suffix: "true"}, "containers": [container], **spec}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }


def operator_daemon_sets(hostengine="nvidia-dcgm:5555"):
    """Both stacks. A node's labels choose between them."""
    engine = {"name": "nvidia-dcgm-ctr", "image": "dcgm:4.5.2"}
    dra_exporter = exporter_container("nvidia-dcgm-exporter-dra", "nvidia-dcgm-dra:5555")
    return [
        daemon_set(
            "nvidia-driver-daemonset",
            "driver",
            {"name": "nvidia-driver-ctr", "image": "driver:580"},
            {"app.kubernetes.io/component": "nvidia-driver"},
        ),
        *([daemon_set("nvidia-dcgm", "dcgm", engine)] if hostengine else []),
        daemon_set(
            "nvidia-dcgm-exporter", "dcgm-exporter", exporter_container(hostengine=hostengine)
        ),
        daemon_set("nvidia-dcgm-dra", "dcgm-dra", engine),
        daemon_set("nvidia-dcgm-exporter-dra", "dcgm-exporter-dra", dra_exporter),
    ]


def device(index, uuid, kind="gpu", taints=()):
    attributes = {"type": kind, "parentUUID" if kind == "mig" else "uuid": uuid}
    return {
        "name": f"gpu-{index}",
        "attributes": {key: {"string": value} for key, value in attributes.items()},
        "taints": list(taints),
    }


def resource_slice(node_name, devices, generation=1, of=1, driver="gpu.nvidia.com"):
    pool = {"name": node_name, "generation": generation, "resourceSliceCount": of}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node_name}-{driver}-{generation}"},
        "spec": {"driver": driver, "nodeName": node_name, "pool": pool, "devices": devices},
    }


def running(since, restarts=0, last=None, ready=True):
    """A container's status, less its name."""
    return {
        "ready": ready,
        "restartCount": restarts,
        "state": {"running": {"startedAt": stamp(since)}},
        "lastState": {"terminated": last} if last else {},
    }


def waiting(reason, restarts=0, last=None):
    return {
        "ready": False,
        "restartCount": restarts,
        "state": {"waiting": {"reason": reason}},
        "lastState": {"terminated": last} if last else {},
    }


def stamp(time):
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"
