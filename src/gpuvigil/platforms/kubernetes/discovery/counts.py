"""Works out how many physical GPUs a node should have. If in doubt, the count is unknown."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpuvigil.core.model.inventory import ReportedCount
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.slices import ResourceSliceIndex

STATED = "gpuvigil/expect-gpus"
ALLOCATABLE = "allocatable nvidia.com/gpu"

_COUNT = "nvidia.com/gpu.count"
_PRODUCT = "nvidia.com/gpu.product"
_CLOUD_COUNTS = (
    "cloud.google.com/gke-accelerator-count",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
)
_SHARING_LABELS = (
    "nvidia.com/device-plugin.config",
    "cloud.google.com/gke-gpu-sharing-strategy",
    "cloud.google.com/gke-max-shared-clients-per-gpu",
    "cloud.google.com/gke-gpu-partition-size",
)
_MOST_GPUS_IN_A_NODE = 16
_NO_MACHINE_TYPE = ("", "unknown", "k3s", "rke2")


def claims(node: NodeFacts, published: ResourceSliceIndex) -> list[ReportedCount]:
    """Return the count of each source, the most trusted first."""
    if stated := _label_claim(node, STATED):
        return [stated]
    found = []
    if published.complete and published.gpus:
        found.append(ReportedCount(len(published.gpus), "ResourceSlices"))
    if published.passed_through:
        # The other sources count GPUs that the host cannot see.
        return found
    # Under the `single` strategy the label counts MIG devices.
    if "-MIG-" not in node.labels.get(_PRODUCT, "") and (label := _label_claim(node, _COUNT)):
        found.append(label)
    cloud = [claim for key in _CLOUD_COUNTS if (claim := _label_claim(node, key))]
    units = node.resources.get("nvidia.com/gpu", 0)
    # A multiple of the cloud's count means time-slicing that no label shows.
    multiplied = any(units > it.count and units % it.count == 0 for it in cloud)
    if 0 < units <= _MOST_GPUS_IN_A_NODE and not multiplied and not _is_divided(node):
        found.append(ReportedCount(units, ALLOCATABLE))
    return found + cloud


def _label_claim(node: NodeFacts, key: str) -> ReportedCount | None:
    text = node.labels.get(key, "")
    return (
        ReportedCount(int(text), f"label {key}") if re.fullmatch(r"[1-9][0-9]{0,2}", text) else None
    )


def _is_divided(node: NodeFacts) -> bool:
    labels = node.labels
    return (
        any(count for name, count in node.resources.items() if name != "nvidia.com/gpu")
        or any(key in labels for key in _SHARING_LABELS)
        or bool(re.search("-SHARED|-MIG-", labels.get(_PRODUCT, "")))
        or labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")
        or labels.get("nvidia.com/gpu.sharing-strategy", "none") != "none"
        or labels.get("nvidia.com/mig.config", "all-disabled") != "all-disabled"
    )


def machine_type(node: NodeFacts) -> tuple[str, str] | None:
    """Return the machine type, and a second value that must match for equal GPU counts."""
    labels = node.labels
    if (name := labels.get("node.kubernetes.io/instance-type", "")) not in _NO_MACHINE_TYPE:
        # GKE attaches any number of GPUs to some types, but the same to all nodes of a pool.
        return name, labels.get("cloud.google.com/gke-nodepool", "")
    if (name := labels.get("nvidia.com/gpu.machine", "")) not in _NO_MACHINE_TYPE:
        return name, re.split("-SHARED|-MIG-", labels.get(_PRODUCT, ""))[0]
    return None


def usual_counts(
    counted: Iterable[tuple[tuple[str, str] | None, int]],
) -> dict[tuple[str, str], int]:
    """The most common count of each machine type. A tie goes to the higher."""
    tallies = defaultdict[tuple[str, str], Counter[int]](Counter)
    for kind, count in counted:
        if kind:
            tallies[kind][count] += 1
    return {kind: max(it, key=lambda count: (it[count], count)) for kind, it in tallies.items()}


def higher_count(
    node: NodeFacts, own: Sequence[ReportedCount], usual: Mapping[tuple[str, str], int]
) -> ReportedCount | None:
    """Return a higher count from another source or from nodes of the same type, if there is one."""

    def other_counts() -> Iterator[ReportedCount]:
        for claim in own[1:]:
            yield ReportedCount(claim.count, f"{claim.source} says")
        kind = machine_type(node)
        # These counts do not come from the driver, so a fault cannot lower them.
        certain = any(key in node.labels for key in (STATED, *_CLOUD_COUNTS))
        if kind and kind in usual and not certain:
            yield ReportedCount(usual[kind], f"other nodes of type {kind[0]} have")

    highest = max(other_counts(), key=lambda claim: claim.count, default=None)
    return highest if highest and (not own or highest.count > own[0].count) else None
