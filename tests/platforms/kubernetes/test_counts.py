import json
import re

import pytest
import yaml

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import ReportedCount
from gpuvigil.sim.gpu import gpus_of
from tests.support.kubernetes.facts import node_of, pod
from tests.support.kubernetes.manifests import (
    COUNT,
    PRODUCT,
    device,
    exporter_container,
    node,
    resource_slice,
)
from tests.support.virtual import exporter, run

GPU = "nvidia.com/gpu"
KARPENTER = {
    "karpenter.k8s.aws/instance-gpu-manufacturer": "nvidia",
    "karpenter.k8s.aws/instance-gpu-count": "4",
}
GKE = {"cloud.google.com/gke-accelerator": "nvidia-l4"}


@pytest.mark.parametrize(
    ("labels", "capacity", "expected", "source"),
    [
        ({COUNT: "8"}, {GPU: "7"}, 8, f"label {COUNT}"),
        ({COUNT: "8", "gpuvigil/expect-gpus": "6"}, {}, 6, "label gpuvigil/expect-gpus"),
        ({}, {GPU: "4"}, 4, f"allocatable {GPU}"),
        (KARPENTER, {}, 4, "label karpenter.k8s.aws/instance-gpu-count"),
        (KARPENTER, {GPU: "16"}, 4, "label karpenter.k8s.aws/instance-gpu-count"),
        ({}, {GPU: "1k"}, None, None),
        ({}, {f"{GPU}.shared": "8"}, None, None),
        ({}, {GPU: "2", "nvidia.com/mig-1g.5gb": "7"}, None, None),
        ({f"{GPU}.sharing-strategy": "mps"}, {GPU: "8"}, None, None),
        (GKE | {"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}, {GPU: "7"}, None, None),
        ({COUNT: "7", PRODUCT: "A100-MIG-1g.5gb"}, {GPU: "7"}, None, None),
        ({COUNT: "0", PRODUCT: "A100-MIG-INVALID"}, {}, None, None),
        ({COUNT: "eight"}, {}, None, None),
    ],
)
def test_the_count_and_its_source(labels, capacity, expected, source):
    found = node_of(node("a", labels, capacity))
    assert (found.expected, found.expected_from) == (expected, source)


@pytest.mark.parametrize(
    "labels",
    [{}, {"karpenter.k8s.aws/instance-gpu-manufacturer": "amd"}],
)
def test_what_is_no_gpu_node(labels):
    assert node_of(node("a", labels)) is None


def test_a_resource_at_zero_is_a_gpu_node_without_a_count():
    assert node_of(node("a", {}, {GPU: "0"})).expected is None


def test_a_restriction_hides_no_shrunken_count():
    restricted = pod(container=exporter_container(args=["-d", "g:0-7"]))
    found = node_of(node("a", {COUNT: "7"}, {GPU: "8"}), restricted)
    assert (found.expected, found.higher_count.count) == (7, 8)


def test_slices_come_first_and_only_their_newest_whole_generation():
    old = resource_slice("a", [device(n, f"GPU-{n}") for n in range(3)])
    devices = [device(0, "GPU-0"), device(0, "GPU-0", "vfio"), device(1, "GPU-0", "mig")]
    found = node_of(old, resource_slice("a", devices, generation=2))
    assert (found.expected, found.expected_from) == (1, "ResourceSlices")
    assert found.higher_count == ReportedCount(8, f"label {COUNT} says")
    assert node_of(resource_slice("a", devices, of=2)).expected_from == f"label {COUNT}"


def test_a_gpu_that_is_passed_through_is_not_expected():
    found = node_of(resource_slice("a", [device(0, "GPU-0"), device(1, "GPU-1", "vfio")]))
    assert (found.expected, found.higher_count) == (1, None)


@pytest.mark.parametrize(
    ("devices", "expected"), [("f", 8), ("g+i", 8), ("g:0,2-4", 4), ("g:6-9", 2), ("i:1", None)]
)
def test_a_restricted_exporter(devices, expected):
    assert node_of(pod(container=exporter_container(args=["-d", devices]))).expected == expected


def typed(name, count, **more):
    return node(name, {COUNT: str(count), "node.kubernetes.io/instance-type": "big", **more})


def test_the_usual_count_of_a_machine_type_casts_doubt():
    assert node_of(typed("a", 7), typed("b", 8)).higher_count.count == 8
    assert node_of(typed("a", 4), typed("b", 4), typed("c", 8)).higher_count is None
    assert node_of(typed("a", 4, **KARPENTER), typed("b", 8)).higher_count is None
    assert node_of(node("a", {COUNT: "7"}), node("b", {COUNT: "8"})).higher_count is None


@pytest.mark.parametrize(
    ("objects", "exported", "codes"),
    [
        ([typed("a", 7), typed("b", 8)], 8, []),
        ([typed("a", 7), typed("b", 8)], 7, [Code.COUNT_SUSPECT]),
        ([typed("a", 7), typed("b", 8)], 6, [Code.GPU_MISSING]),
        ([node("a", {}, {GPU: "8"})], 7, [Code.GPU_MISSING]),
        ([node("a", {}, {GPU: "8"})], 2, [Code.COUNT_SUSPECT]),
        ([node("a", {COUNT: "4"}, {GPU: "8"})], 4, [Code.COUNT_SUSPECT]),
    ],
)
def test_the_exporter_settles_a_doubt(objects, exported, codes):
    outcome = run(
        {"a": exporter(gpus_of("a", exported), every=0.5)}, nodes=[node_of(*objects, pod())]
    )
    assert [code for code, _ in outcome.problems] == codes


def test_taints_of_the_dra_driver():
    def findings(*taints_by_device):
        devices = [device(n, f"GPU-{n}", taints=it) for n, it in enumerate(taints_by_device)]
        return [(it.code, it.gpu) for it in node_of(resource_slice("a", devices), pod()).findings]

    lost = {"key": "gpu.nvidia.com/gpu-lost", "effect": "NoSchedule"}
    assert findings([lost], [lost]) == [(Code.GPU_LOST, None)]
    assert findings([], [lost]) == [(Code.GPU_LOST, "GPU-1")]
    assert findings([{"key": "gpu.nvidia.com/unmonitored", "effect": "None"}]) == []
    assert findings([{"key": "example.com/reserved", "effect": "NoSchedule"}]) == []


LABEL_READINGS = {
    "h100-mig-disabled.json": (1, None),
    "h100-mig-mixed.json": (1, None),
    "paused-for-driver-upgrade.txt": (None, "paused"),
    "time-slicing-renamed.txt": (4, None),
    "time-slicing-shared.txt": (4, None),
    "v100-8gpu-gfd-only.txt": (8, None),
}


def test_the_real_labels(samples):
    readings = {}
    for path in (samples / "node-labels").iterdir():
        text = path.read_text()
        if text.startswith("{"):
            labels = json.loads(text)
        else:
            labels = dict(re.findall(r'(nvidia[\w./-]+)(?:=|": ")([^\s"]*)', text))
        found = node_of(node("a", labels, dict(re.findall(r"(nvidia\S+): +(\d+)", text))))
        readings[path.name] = found.expected, found.unavailable and found.unavailable.state
    assert readings == LABEL_READINGS


SLICE_READINGS = {
    "device-entry-gpu.yaml": (1, ["GPU-2fa81118"], None, []),
    "device-entry-mig.yaml": (1, ["GPU-2fa81118"], None, []),
    "device-entry-vfio.yaml": (None, [], "excluded", []),
    "fragment-taint-xid43.yaml": (1, ["GPU-0"], None, [Code.XID_SEEN]),
    "fragment-v1beta1-basic.yaml": (1, [""], None, []),
    "v1-list-vgpu.yaml": (1, ["GPU-0b580e61"], None, []),
    "v1-two-t4.yaml": (2, ["GPU-da96f367", "GPU-204349eb"], None, []),
}


def test_the_real_slices(samples):
    readings = {}
    for path in (samples / "resourceslice").iterdir():
        sample = yaml.safe_load(path.read_text().replace("gpu-node-1", "a"))
        if isinstance(sample, list):
            sample = resource_slice("a", sample)
        elif "taints" in sample:
            sample = resource_slice("a", [device(0, "GPU-0") | sample])
        found = node_of(node("a", {}), sample.get("items", [sample])[0], pod())
        readings[path.name] = (
            found.expected,
            [gpu.uuid[:12] for gpu in found.known_gpus],
            found.unavailable and found.unavailable.state,
            [finding.code for finding in found.findings],
        )
    assert readings == SLICE_READINGS
