"""Which pods a drain evicts, waits for, or leaves."""

from datetime import UTC, datetime

import msgspec
import pytest

from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.platforms.kubernetes.remediation.pods import plan_drain

BEGAN, NOW = 10_000, 20_000
TOLERATES = {"tolerations": [{"operator": "Exists"}]}
GPU = {"containers": [{"name": "a", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


NEW = {"creationTimestamp": at(BEGAN + 1)}


@pytest.mark.parametrize(
    ("meta", "spec", "outcome"),
    [
        ({}, TOLERATES | GPU, "evicted"),
        (NEW, GPU, "evicted"),
        (NEW, TOLERATES, "stays"),
        (NEW, TOLERATES | GPU, "toleration"),
        (NEW | {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, TOLERATES, "do-not-evict"),
        ({"deletionTimestamp": at(NOW - 599)}, GPU, "pods"),
        ({"deletionTimestamp": at(NOW - 601)}, GPU, "stays"),
    ],
)
def test_a_pod_that_comes_back_or_cannot_stop(meta, spec, outcome):
    owners = [{"kind": "ReplicaSet", "name": "a", "controller": True}]
    meta = {"name": "a", "creationTimestamp": at(0), "ownerReferences": owners} | meta
    text = msgspec.json.encode({"metadata": meta, "spec": {"containers": [{"name": "a"}]} | spec})
    plan = plan_drain([msgspec.json.decode(text, type=PodObject)], BEGAN, True, NOW)
    found = [*(it.what for it in plan.waits), *("evicted" for _ in plan.to_evict)]
    assert (found or ["stays"]) == [outcome]
