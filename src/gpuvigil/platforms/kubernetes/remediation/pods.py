"""Decides which of a node's pods are evicted, which are waited for, and which may stay."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from gpuvigil.core.model.remediation import Wait
from gpuvigil.core.text import listed
from gpuvigil.formats.kubernetes.pods import PodObject

_CORDON = "node.kubernetes.io/unschedulable"
# The watch must not stop itself. It starts again with the node.
_OUR_PARTS = ("agent", "watch", "reboot", "test")
# Its grace period is over, so it was killed. Only a reboot ends a process that hangs in the driver.
_STUCK_AFTER = 600.0


class DrainPlan(Struct, frozen=True):
    to_evict: Sequence[PodObject]
    waits: Sequence[Wait]


def plan_drain(pods: Iterable[PodObject], began: float, evicts_jobs: bool, now: float) -> DrainPlan:
    to_evict, waits = [], []
    pods = [it for it in pods if not _may_stay(it, now)]
    # A job may need the node's other pods.
    has_jobs = not evicts_jobs and any(map(_is_a_job, pods))
    for pod in pods:
        if wait := next(_reasons_to_wait(pod, began, evicts_jobs), None):
            waits.append(Wait(wait.what, f"{title_of(pod)} {wait.detail}"))
        elif not (has_jobs or _comes_back(pod, began)):
            to_evict.append(pod)
    return DrainPlan(to_evict, waits)


def summed_up(waits: Sequence[Wait]) -> Wait:
    """Name first what may last."""
    waits = sorted(waits, key=lambda it: (it.what == "pods", it.detail))
    return Wait(waits[0].what, listed([it.detail for it in waits], 3))


def title_of(pod: PodObject) -> str:
    return f"{pod.metadata.namespace}/{pod.metadata.name}"


def _may_stay(pod: PodObject, now: float) -> bool:
    meta, labels = pod.metadata, pod.metadata.labels
    owners = {it.kind for it in meta.owner_references if it.controller}
    is_ours = labels.get("app.kubernetes.io/name") == "gpuvigil"
    if is_ours and labels.get("app.kubernetes.io/component") in _OUR_PARTS:
        return True
    is_stuck = meta.deletion_timestamp and now - meta.deletion_timestamp.timestamp() > _STUCK_AFTER
    has_ended = pod.status.phase in ("Succeeded", "Failed")
    return bool(has_ended or is_stuck or "DaemonSet" in owners or meta.annotations.mirror)


def _comes_back(pod: PodObject, began: float) -> bool:
    """Return whether it came in spite of the cordon, as it would after each eviction."""
    created = pod.metadata.creation_timestamp
    is_new = created is not None and created.timestamp() >= int(began)
    return is_new and any(it.tolerates(_CORDON) for it in pod.spec.tolerations)


def _is_a_job(pod: PodObject) -> bool:
    return pod.spec.restart_policy != "Always"


def _reasons_to_wait(pod: PodObject, began: float, evicts_jobs: bool) -> Iterator[Wait]:
    meta = pod.metadata
    if meta.deletion_timestamp:
        yield Wait("pods", "is stopping")
    if annotation := meta.annotations.against_eviction:
        yield Wait("do-not-evict", f"has the annotation {annotation}")
    if not any(it.controller for it in meta.owner_references):
        yield Wait("bare-pod", "has no controller that would replace it")
    if not evicts_jobs and _is_a_job(pod):
        yield Wait("jobs", "is a job, and the policy lets it finish")
    if _comes_back(pod, began) and (pod.has_a_gpu_limit or pod.claim_names):
        yield Wait("toleration", "has a GPU and tolerates the cordon, so it would come back")
