"""Cordons and uncordons a node, where taints cannot be used. It removes only our own cordon."""

from collections.abc import Sequence

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.formats.kubernetes.meta import MARK
from gpuvigil.platforms.kubernetes.actions import owner_annotation
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.discovery.listing import NODES
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.restart_targets import cordon_blocker

_MOST_TRIES = 5


async def reconcile_cordon(api: Api, node: NodeFacts, faults: Sequence[Fault]) -> bool:
    """Cordon a node with faults, or uncordon one without. Raises ApiError.

    Return whether it did so. Each write carries the node's resourceVersion, so it cannot overwrite
    someone else's change.
    """
    for _ in range(_MOST_TRIES):
        change = _cordon(node, faults) if faults else _uncordon(node)
        if change is None:
            return False
        annotations, spec = change
        patch = {
            "metadata": {"resourceVersion": node.version, "annotations": annotations},
            "spec": spec,
        }
        try:
            await api.write(
                "PATCH",
                f"/api/v1/nodes/{node.name}",
                "nodes",
                patch,
                query={"fieldManager": owner_annotation.MANAGER},
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            fresh = await NODES.list(api, node.name)
            if not fresh or fresh[0].uid != node.uid:
                return False
            node = fresh[0]
        else:
            return bool(spec)
    raise PlatformError("other clients changed the node at every try")


_Patch = tuple[dict[str, str] | dict[str, None], dict[str, bool | None]]


def _cordon(node: NodeFacts, faults: Sequence[Fault]) -> _Patch | None:
    annotation = owner_annotation.annotation(node.name, node.name, node.uid, faults)
    if not node.unschedulable:
        return annotation, {"unschedulable": True}
    named = {fault.device_key for fault in node.mark.faults} if node.mark else set()
    outdated = node.cordon_is_ours and named != {fault.device_key for fault in faults}
    return (annotation, {}) if outdated else None


def _uncordon(node: NodeFacts) -> _Patch | None:
    if not node.mark:
        return None
    if node.cordon_is_ours and node.pause:
        raise PlatformError(f"no node is uncordoned during maintenance ({node.pause.label})")
    if blocker := cordon_blocker(node):
        raise PlatformError(blocker.detail)
    return {MARK: None}, {"unschedulable": None} if node.cordon_is_ours else {}
