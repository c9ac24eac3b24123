"""Reads a Node object's GPU labels, readiness, cordon and maintenance state."""

import sys
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from gpuvigil.core.model.labels import Labels, packed
from gpuvigil.formats.kubernetes.meta import KURED, MACHINE_CONFIG, Condition
from gpuvigil.formats.kubernetes.nodes import NodeObject
from gpuvigil.formats.quantity import parse_quantity
from gpuvigil.platforms.kubernetes.actions import owner_annotation

DEPLOY = "nvidia.com/gpu.deploy."
EXCLUDE = "gpuvigil/exclude"
HEALTHY = "GPUHealthy"
PRESENT = "nvidia.com/gpu.present"
AKS_EXPORTER = "kubernetes.azure.com/dcgm-exporter"

_UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
# `upgrade-required` only means queued: a node can work in that state for weeks. In `upgrade-failed`
# the operator has stopped.
_UPGRADE_FAILED = "upgrade-failed"
_NOT_UPGRADING = ("", "upgrade-required", "upgrade-done", _UPGRADE_FAILED)
# Prefixes of the taints of tools that drain a node to delete or reboot it.
_EMPTYING = (
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
    "aws-node-termination-handler/",
    "cloud.google.com/impending-node-termination",
    "medik8s.io/",
    "node.kubernetes.io/out-of-service",
    "node.cloudprovider.kubernetes.io/shutdown",
)
_KEPT_LABELS = ("gpu", "mig", "accelerator", "instance-type", "10de", "nodepool", "nvidia", "dcgm")
# Labels that show an NVIDIA GPU, with the prefix that their value must have.
GPU_LABELS = {
    PRESENT: "true",
    "feature.node.kubernetes.io/pci-10de.present": "true",
    "feature.node.kubernetes.io/pci-0300_10de.present": "true",
    "feature.node.kubernetes.io/pci-0302_10de.present": "true",
    "karpenter.k8s.aws/instance-gpu-manufacturer": "nvidia",
    "eks.amazonaws.com/instance-gpu-manufacturer": "nvidia",
    "karpenter.azure.com/sku-gpu-manufacturer": "nvidia",
    "kubernetes.azure.com/accelerator": "nvidia",
    "cloud.google.com/gke-accelerator": "nvidia",
    "k8s.amazonaws.com/accelerator": "nvidia",
    "accelerator": "nvidia",
    AKS_EXPORTER: "enabled",
    "nvidia.com/gpu.count": "",
    "nvidia.com/gpu.product": "",
    "gpuvigil/expect-gpus": "",
}


class Pause(Struct, frozen=True):
    label: str
    since: datetime | None


class NodeFacts(Struct, frozen=True):
    name: str
    uid: str = ""
    labels: Mapping[str, str] = {}
    resources: Mapping[str, int] = {}
    """NVIDIA's resources, as many as the device plugin found, healthy or not."""
    address: str = ""
    not_ready: str | None = None
    pause: Pause | None = None
    version: str = ""
    unschedulable: bool = False
    mark: owner_annotation.OwnerAnnotation | None = None
    cordon_is_ours: bool = False
    gpu_health: Condition | None = None
    all_labels: Labels = ()
    """For pools and --selector. `labels` has only those about GPUs."""
    others_hold: str = ""
    """Shows that another tool wants the node cordoned. Its own cordon would change nothing."""

    @property
    def has_lost_its_gpus(self) -> bool:
        """Whether the node had GPUs.

        The operator writes `false` only where it had written `true`.
        """
        return self.labels.get(PRESENT) == "false" and not any(self.resources.values())

    @property
    def claims_gpus(self) -> bool:
        """Whether the node should have GPUs. A resource at 0 counts: a dead driver leaves that."""
        return bool(self.resources or self.has_lost_its_gpus) or any(
            value.startswith(GPU_LABELS[key])
            if key in GPU_LABELS
            else key.startswith(DEPLOY) and value not in ("", "false")
            for key, value in self.labels.items()
        )

    @property
    def opted_out(self) -> str | None:
        """Why the GPU Operator puts no exporter here."""
        workload = self.labels.get("nvidia.com/gpu.workload.config", "")
        # With a cluster-wide default workload, only the deploy labels show it.
        if any(self.labels.get(DEPLOY + it) == "true" for it in ("vfio-manager", "vgpu-manager")):
            workload = workload or "vm-passthrough or vm-vgpu"
        if workload.startswith("vm-"):
            return f"its GPUs go to virtual machines ({workload}), where the host cannot see them"
        for operand in ("operands", "dcgm-exporter", "dcgm-exporter-dra"):
            if self.labels.get(DEPLOY + operand) == "false":
                return f"opted out by {DEPLOY}{operand}=false"
        return None


def node_facts(node: NodeObject) -> NodeFacts:
    status = node.status
    labels = {
        key: value
        for key, value in node.metadata.labels.items()
        if not key.startswith("nvidia.com/cuda") and any(part in key for part in _KEPT_LABELS)
    }
    resources = {
        name: int(parse_quantity(amount) or 0)
        for name, amount in (status.allocatable | status.capacity).items()
        if name.startswith(("nvidia.com/gpu", "nvidia.com/mig-"))
    }
    ready = next((it for it in status.conditions if it.type == "Ready"), None)
    not_ready = None
    if ready and ready.status != "True":
        not_ready = f"NotReady ({ready.reason})" if ready.reason else "NotReady"
    address = next((it.address for it in status.addresses if it.type == "InternalIP"), "")
    meta = node.metadata
    mark = owner_annotation.read_mark(meta.annotations.mark, meta.name)
    return NodeFacts(
        sys.intern(meta.name),
        meta.uid,
        _shared_dict((*labels.items(),)),
        _shared_dict((*resources.items(),)),
        address,
        not_ready,
        _pause(labels, meta.managed_fields),
        meta.resource_version,
        node.spec.unschedulable,
        mark,
        cordon_is_ours=bool(mark)
        and _cordoned_by(meta.managed_fields) == {owner_annotation.MANAGER},
        gpu_health=next((it for it in status.conditions if it.type == HEALTHY), None),
        all_labels=packed(meta.labels),
        others_hold=_others_hold(node),
    )


@lru_cache(maxsize=256)
def _shared_dict(items: tuple[tuple[str, Any], ...]) -> Mapping[str, Any]:
    """The nodes of a pool have the same GPU labels."""
    return dict(items)


def _others_hold(node: NodeObject) -> str:
    annotations = node.metadata.annotations
    if annotations.kured:
        return f"the annotation {KURED}"
    if annotations.machine_config == "Working":
        return f"the annotation {MACHINE_CONFIG}=Working"
    if node.metadata.labels.get(_UPGRADE_STATE) == _UPGRADE_FAILED:
        return f"the label {_UPGRADE_STATE}={_UPGRADE_FAILED}"
    return next(
        (f"the taint {it.key}" for it in node.spec.taints if it.key.startswith(_EMPTYING)), ""
    )


class _Manager(Struct):
    manager: str = ""
    time: datetime | None = None
    fieldsV1: dict[str, Any] = {}  # noqa: N815


def _cordoned_by(managed_fields: msgspec.Raw) -> set[str]:
    """Return the managers of `spec.unschedulable`.

    Someone who cordons after us replaces us there.
    """
    managers = msgspec.json.decode(managed_fields, type=list[_Manager])
    return {it.manager for it in managers if "f:unschedulable" in it.fieldsV1.get("f:spec", {})}


def _pause(labels: Mapping[str, str], managed_fields: msgspec.Raw) -> Pause | None:
    keys = [
        key for key, value in labels.items() if key.startswith(DEPLOY) and "paused-for" in value
    ]
    keys.sort(key=lambda key: "dcgm-exporter" not in key)
    if labels.get(_UPGRADE_STATE, "") not in _NOT_UPGRADING:
        keys.append(_UPGRADE_STATE)
    if labels.get("nvidia.com/mig.config.state") in ("pending", "rebooting"):
        keys.append("nvidia.com/mig.config.state")
    if not keys:
        return None
    # This is the time of the manager's last change to any field, so the pause is at least as old.
    times = [
        manager.time
        for manager in msgspec.json.decode(managed_fields, type=list[_Manager])
        for owned in [manager.fieldsV1.get("f:metadata", {}).get("f:labels", {})]
        if manager.time and any(f"f:{key}" in owned for key in keys)
    ]
    return Pause(f"{keys[0]}={labels[keys[0]]}", min(times, default=None))
