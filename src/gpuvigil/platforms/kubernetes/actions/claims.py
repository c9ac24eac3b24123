"""Whether a taint would keep the GPU Operator's own pods off a node.

On its DRA stack, the DCGM and validator pods claim all of a node's GPUs. With one tainted, their
replacements stay Pending, and a driver upgrade waits for them for ever.
"""

from msgspec import Raw

from gpuvigil.core.model.injection import Toleration, untolerated
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.client.objects import ApiObject, Metadata
from gpuvigil.platforms.kubernetes.discovery.listing import DRA, slice_collection
from gpuvigil.platforms.kubernetes.discovery.nodes import DEPLOY, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.pods import meant_for

_OPERANDS = ("dcgm-dra", "dcgm-exporter-dra", "dra-validator")
_PODS = "app in (nvidia-dcgm-dra,nvidia-dcgm-exporter-dra,nvidia-operator-validator)"


class _Request(ApiObject, frozen=True):
    allocation_mode: str = ""
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    exactly: "_Request | None" = None
    """From v1beta2 the request is nested here."""

    @property
    def is_held_up(self) -> bool:
        if self.exactly:
            return self.exactly.is_held_up
        takes_all = self.admin_access or self.allocation_mode == "All"
        return takes_all and bool(untolerated(self.tolerations))


class _Devices(ApiObject, frozen=True):
    requests: tuple[_Request, ...] = ()


class _ClaimSpec(ApiObject, frozen=True):
    devices: _Devices = _Devices()


class _Claim(ApiObject, frozen=True):
    spec: _ClaimSpec


class _ClaimName(ApiObject, frozen=True):
    resource_claim_name: str = ""


class _PodStatus(ApiObject, frozen=True):
    resource_claim_statuses: tuple[_ClaimName, ...] = ()


class _PodSpec(ApiObject, frozen=True):
    resource_claims: tuple[_ClaimName, ...] = ()
    node_name: str = ""
    affinity: Raw = Raw(b"{}")


class _Pod(ApiObject, frozen=True):
    metadata: Metadata
    spec: _PodSpec
    status: _PodStatus = _PodStatus()


def runs_the_dra_stack(node: NodeFacts) -> bool:
    return any(node.labels.get(DEPLOY + operand, "false") != "false" for operand in _OPERANDS)


async def claims_tolerate(api: Api, node: str) -> bool | None:
    """None if there is no claim to judge by, as between two pods. Raises ApiError."""

    def if_here(pod: _Pod) -> _Pod | None:
        return pod if (pod.spec.node_name or meant_for(pod.spec.affinity)) == node else None

    pods: list[_Pod] = []
    # The very pods that a taint holds up are bound to no node.
    for bound_to in (node, ""):
        query = {"labelSelector": _PODS, "fieldSelector": f"spec.nodeName={bound_to}"}
        pods += (await api.list("/api/v1/pods", Permission("list", "pods"), _Pod, if_here, query))[
            0
        ]
    slices = await slice_collection(api)
    root = slices.path.rpartition("/")[0] if slices else ""
    paths = [
        f"{root}/namespaces/{pod.metadata.namespace}/resourceclaims/{claim.resource_claim_name}"
        for pod in pods
        for claim in (*pod.spec.resource_claims, *pod.status.resource_claim_statuses)
        if claim.resource_claim_name
    ]
    requests: list[_Request] = []
    for path in paths:
        try:
            claim = await api.get(path, Permission("get", "resourceclaims", DRA), _Claim)
        except ApiError as error:
            if error.status == 403:
                return False
            if error.status != 404:
                raise
        else:
            requests += claim.spec.devices.requests
    return not any(request.is_held_up for request in requests) if requests else None
