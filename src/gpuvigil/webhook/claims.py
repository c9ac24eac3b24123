"""Adds tolerations for our taints to the GPU Operator's DRA claims.

Without them, one tainted GPU stops the monitoring of its whole node. They are added to each new
claim, because its template cannot be changed.
"""

from gpuvigil.core.model.injection import TOLERATED_EFFECT, untolerated
from gpuvigil.formats.kubernetes.dra import ClaimObject, DeviceRequest
from gpuvigil.webhook.patch import Changes, append, warn

# A claim has none of its pod's labels, so it is recognised by the pod's name.
_PODS = ("nvidia-dcgm-", "nvidia-dra-validator-")
_DEVICE_CLASS = "gpu.nvidia.com"
_MOST_TOLERATIONS = 16


def mutate_claim(claim: ClaimObject) -> Changes:
    changes, owners = Changes(), claim.metadata.owner_references
    if any(it.kind == "Pod" and it.name.startswith(_PODS) for it in owners):
        for index, request in enumerate(claim.spec.devices.requests):
            path = f"/spec/devices/requests/{index}{'/exactly' if request.exactly else ''}"
            changes += _tolerate(request.exactly or request, f"{path}/tolerations")
    return changes


def _tolerate(request: DeviceRequest, path: str) -> Changes:
    changes, present = Changes(), request.tolerations
    if not request.admin_access or request.device_class_name != _DEVICE_CLASS:
        return changes
    missing = untolerated(present)
    if len(present) + len(missing) > _MOST_TOLERATIONS:
        # The API server would refuse the claim, and its pod would never start.
        return warn(f"no tolerations added: a request holds at most {_MOST_TOLERATIONS}")
    for key in missing:
        toleration = {"key": key, "operator": "Exists", "effect": TOLERATED_EFFECT}
        changes += append(path, toleration, is_first=not (present or changes.patch))
    return changes
