"""Checks whether the GPU Operator's own DRA claims tolerate our taints.

On its DRA stack, the DCGM and validator pods claim all GPUs of a node. If one GPU is tainted, new
pods stay Pending, and a driver upgrade never finishes.
"""

from gpuvigil.core.model.injection import TOLERATED_TAINTS, untolerated
from gpuvigil.formats.kubernetes.dra import ClaimObject, DeviceRequest
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.listing import DRA, slice_collection
from gpuvigil.platforms.kubernetes.discovery.nodes import DEPLOY, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.pods import meant_for

_OPERANDS = ("dcgm-dra", "dcgm-exporter-dra", "dra-validator")
_PODS = "app in (nvidia-dcgm-dra,nvidia-dcgm-exporter-dra,nvidia-operator-validator)"


def runs_the_dra_stack(node: NodeFacts) -> bool:
    return any(node.labels.get(DEPLOY + operand, "false") != "false" for operand in _OPERANDS)


async def blocking_keys(api: Api, node: str) -> set[str] | None:
    """Return the keys of our taints that would block such a claim. Raises ApiError.

    Return None if the node has no such claim now, as between two pods.
    """

    def if_here(pod: PodObject) -> PodObject | None:
        return pod if (pod.spec.node_name or meant_for(pod.spec.affinity)) == node else None

    pods: list[PodObject] = []
    # A pod that a taint blocks is not bound to any node.
    for bound_to in (node, ""):
        query = {"labelSelector": _PODS, "fieldSelector": f"spec.nodeName={bound_to}"}
        pods += (
            await api.list("/api/v1/pods", Permission("list", "pods"), PodObject, if_here, query)
        )[0]
    slices = await slice_collection(api)
    root = slices.path.rpartition("/")[0] if slices else ""
    paths = [
        f"{root}/namespaces/{pod.metadata.namespace}/resourceclaims/{name}"
        for pod in pods
        for name in pod.claim_names
    ]
    requests: list[DeviceRequest] = []
    for path in paths:
        try:
            claim = await api.get(path, Permission("get", "resourceclaims", DRA), ClaimObject)
        except ApiError as error:
            if error.status == 403:
                return set(TOLERATED_TAINTS)
            if error.status != 404:
                raise
        else:
            requests += claim.spec.devices.requests
    return {key for it in requests for key in _blocked_by(it)} if requests else None


def _blocked_by(request: DeviceRequest) -> list[str]:
    request = request.exactly or request
    takes_all = request.admin_access or request.allocation_mode == "All"
    return untolerated(request.tolerations) if takes_all else []
