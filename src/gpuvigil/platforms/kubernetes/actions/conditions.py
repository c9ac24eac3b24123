"""Writes the node condition GPUHealthy, and resets it when no watch keeps it up to date."""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime

from gpuvigil.core.health.node_condition import DEGRADED_REASON, HEALTHY_REASON, NodeCondition
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.discovery.nodes import HEALTHY, NodeFacts
from gpuvigil.platforms.kubernetes.state.lease import Lease

log = logging.getLogger(__name__)

LEFT_ALONE = NodeCondition(
    None, "HandsOff", "the GPUs are not known to be healthy, and gpuvigil may not change this node"
)
NOT_WATCHED = NodeCondition(None, "NotWatched", "gpuvigil no longer watches this node")
_SWITCHED_OFF = NodeCondition(None, "QuarantineOff", "gpuvigil runs without --quarantine")
_STATUS = {True: "True", False: "False", None: "Unknown"}
_ASK_AGAIN_AFTER = 60.0


def says_healthy(node: NodeFacts) -> bool:
    """Return whether we set GPUHealthy=True. Another tool may use the same condition type."""
    return node.gpu_health is not None and node.gpu_health.reason in (
        HEALTHY_REASON,
        DEGRADED_REASON,
    )


async def write(api: Api, node: NodeFacts, node_condition: NodeCondition) -> None:
    """Write the condition if it has changed. Raises ApiError."""
    told, old = (
        (_STATUS[node_condition.healthy], node_condition.reason, node_condition.message),
        node.gpu_health,
    )
    if old and (old.status, old.reason, old.message) == told:
        return
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    condition = dict(zip(("status", "reason", "message"), told, strict=True))
    condition |= {"type": HEALTHY, "lastHeartbeatTime": now}
    if not old or old.status != told[0]:
        condition["lastTransitionTime"] = now
    try:
        # Unlike a plain merge, this one leaves the other conditions alone.
        await api.write(
            "PATCH",
            f"/api/v1/nodes/{node.name}/status",
            "nodes/status",
            {"status": {"conditions": [condition]}},
            patch="strategic-merge-patch",
        )
    except ApiError as error:
        if error.status != 404:
            raise


async def withdraw(
    api: Api, lease: Lease, nodes: Callable[[], list[NodeFacts]], interval: float
) -> None:
    """Set our old GPUHealthy=True conditions to Unknown. A watch without --quarantine runs this."""
    complained = False
    while True:
        await asyncio.sleep(interval)
        if not any(map(says_healthy, nodes())):
            continue
        try:
            if lease.held or not await lease.is_in_use():
                for node in filter(says_healthy, nodes()):
                    await write(api, node, _SWITCHED_OFF)
        except ApiError as error:
            if not complained:
                log.warning("an old %s=True cannot be reset: %s", HEALTHY, error.with_rule)
            complained = True
            await asyncio.sleep(_ASK_AGAIN_AFTER)
