"""Finds the pods that have GPUs on a node, and posts an Event on those that a fault affects."""

import hashlib
import logging
from collections.abc import Mapping, Sequence

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.workloads import ScheduledWorkload
from gpuvigil.formats.kubernetes.dra import ClaimObject
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.platforms.kubernetes.actions.events import event_body
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.listing import DRA, slice_collection
from gpuvigil.platforms.kubernetes.discovery.slices import DRIVER

log = logging.getLogger(__name__)

# A container's end has whole seconds, and comes from the node's clock.
_CLOCK_SLACK = 5.0
_ON_THE_GPU = "A GPU that this pod uses has failed. The cause is the node's hardware or driver"
_ON_THE_NODE = "A GPU on this pod's node has failed. The pod may use that GPU"
_ALL_GPUS = "The GPUs of this pod's node have failed. The cause is the node's hardware or driver"


class KubernetesWorkloads:
    def __init__(self, api: Api) -> None:
        self._api = api

    async def workloads_on(self, node: str, since: float) -> list[ScheduledWorkload]:
        def if_running(pod: PodObject) -> PodObject | None:
            return pod if _ran_at(pod, since) else None

        # The API server's cache has an index of pods by node. etcd would read every pod.
        query = {"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"}
        try:
            pods, _ = await self._api.list(
                "/api/v1/pods", Permission("list", "pods"), PodObject, if_running, query
            )
            root, uuids = (
                await self._devices(node) if any(it.claim_names for it in pods) else ("", {})
            )
            found = [await self._workload(pod, root, uuids) for pod in pods]
        except ApiError as error:
            raise PlatformError(f"cannot list the pods of {node}: {error.with_rule}") from None
        return [it for it in found if it]

    async def tell_owners(self, fault: Incident, scheduled: Sequence[ScheduledWorkload]) -> None:
        uids = {it.name: it.uid for it in scheduled}
        for workload in (it for it in fault.workloads or () if it.name in uids):
            namespace, _, name = workload.name.partition("/")
            pod = {"kind": "Pod", "namespace": namespace, "name": name, "uid": uids[workload.name]}
            lead = _ON_THE_GPU if workload.on_gpu else _ON_THE_NODE if fault.gpu else _ALL_GPUS
            message = f"{lead}. {fault.code} on {fault.node}: {fault.described}"
            # With this name, a watch that goes on after a crash cannot post it again.
            subject = f"{pod} {fault.code} {fault.gpu.uuid or fault.gpu.pci} {fault.fault_id}"
            title = {"name": f"gpuvigil-{hashlib.sha256(subject.encode()).hexdigest()[:24]}"}
            body = event_body(title, pod, "Warning", "GpuvigilGpuFault", message)
            try:
                await self._api.write(
                    "POST", f"/api/v1/namespaces/{namespace}/events", "events", body
                )
            except ApiError as error:
                if error.status != 409:
                    log.warning("cannot post an Event on %s: %s", workload.name, error.with_rule)

    async def _devices(self, node: str) -> tuple[str, dict[tuple[str, str], str]]:
        """Return the path of DRA's API, and the UUID of the GPU of each pool and device."""
        if not (collection := await slice_collection(self._api)):
            return "", {}
        devices = (it for each in await collection.list(self._api, node) for it in each.devices)
        return collection.path.rpartition("/")[0], {(it.pool, it.name): it.uuid for it in devices}

    async def _workload(
        self, pod: PodObject, root: str, uuids: Mapping[tuple[str, str], str]
    ) -> ScheduledWorkload | None:
        """Return None for a pod with no GPU. If one of its GPUs is unknown, all are."""
        namespace = pod.metadata.namespace
        gpus = [""] if pod.has_a_gpu_limit else []
        for name in pod.claim_names if root else ():
            path = f"{root}/namespaces/{namespace}/resourceclaims/{name}"
            try:
                claim = await self._api.get(
                    path, Permission("get", "resourceclaims", DRA), ClaimObject
                )
                gpus += _claimed_gpus(claim, uuids)
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                gpus.append("")
        known = frozenset(gpus if all(gpus) else ())
        name = f"{namespace}/{pod.metadata.name}"
        return ScheduledWorkload(name, pod.metadata.uid, uuids=known) if gpus else None


def _ran_at(pod: PodObject, time: float) -> bool:
    start, since = pod.status.start_time or pod.metadata.creation_timestamp, time - _CLOCK_SLACK
    if start and start.timestamp() > time + _CLOCK_SLACK:
        return False
    if pod.status.phase not in ("Succeeded", "Failed"):
        return True
    ends = (it.state.terminated for it in pod.status.container_statuses)
    return any(it and it.finished_at and it.finished_at.timestamp() >= since for it in ends)


def _claimed_gpus(claim: ClaimObject, uuids: Mapping[tuple[str, str], str]) -> list[str]:
    """Return "" for a GPU that is unknown. A monitor with admin access has no GPU."""
    if allocation := claim.status.allocation:
        own = (
            it for it in allocation.devices.results if it.driver == DRIVER and not it.admin_access
        )
        return [uuids.get((it.pool, it.device), "") for it in own]
    requests = (it.exactly or it for it in claim.spec.devices.requests)
    return [
        "" for it in requests if it.device_class_name.endswith("nvidia.com") and not it.admin_access
    ]
