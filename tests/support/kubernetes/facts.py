"""Objects, decoded as the product decodes them, to an inventory."""

from datetime import timedelta

import msgspec
from msgspec.structs import replace

from gpuvigil.formats.kubernetes.dra import SliceObject
from gpuvigil.formats.kubernetes.nodes import NodeObject
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.platforms.kubernetes.discovery.inventory import (
    Facts,
    InventoryOptions,
    take_inventory,
)
from gpuvigil.platforms.kubernetes.discovery.nodes import node_facts
from gpuvigil.platforms.kubernetes.discovery.pods import pod_facts
from gpuvigil.platforms.kubernetes.discovery.slices import slice_facts
from tests.support.kubernetes import manifests
from tests.support.virtual import NOON


def ago(**span):
    return NOON - timedelta(**span)


def pod(labels=None, container=None, status=None, namespace="gpu-operator", node="a", **spec):
    labels = labels or {"app": "nvidia-dcgm-exporter"}
    container = container or manifests.exporter_container()
    status = status or manifests.running(ago(hours=1))
    name = f"{next(iter(labels.values()))}-{node}"
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "uid": name, "labels": labels},
        "spec": {"nodeName": node, "containers": [container], **spec},
        "status": {
            "phase": "Running",
            "podIP": "127.0.0.9",
            "startTime": manifests.stamp(ago(days=1)),
            "containerStatuses": [{"name": container["name"], **status}],
        },
    }


def facts_of(*objects):
    def decoded(kind, shape, read):
        texts = (msgspec.json.encode(it) for it in objects if it["kind"] == kind)
        return list(filter(None, (read(msgspec.json.decode(it, type=shape)) for it in texts)))

    return Facts(
        decoded("Node", NodeObject, node_facts),
        decoded("Pod", PodObject, pod_facts),
        decoded("ResourceSlice", SliceObject, slice_facts),
    )


def inventory_of(*objects, **settings):
    return take_inventory(facts_of(*objects), InventoryOptions(**settings), NOON)


def node_of(*objects, unguarded=False, **settings):
    """The node named "a", with the operator's labels unless it is among the objects.

    Most pods here lack our gate, and that note is left out unless it is asked for.
    """
    if not any(it["kind"] == "Node" for it in objects):
        objects = (manifests.node("a"), *objects)
    inventory, _ = inventory_of(*objects, **settings)
    node = next((node for node in inventory.nodes if node.name == "a"), None)
    if not node or unguarded:
        return node
    return replace(node, findings=tuple(it for it in node.findings if it.code != "unguarded"))
