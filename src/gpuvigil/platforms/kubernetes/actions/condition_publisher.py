"""Writes each node's GPUHealthy condition, and the taints that only give information.

It runs in its own loop, so it never delays a quarantine.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.node_condition import NodeConditions
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.platforms.kubernetes.actions import conditions, taints
from gpuvigil.platforms.kubernetes.actions.device_snapshot import DeviceSnapshot
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.actions.taints import Rule
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.restart_targets import marking_blocker

log = logging.getLogger(__name__)

MOST_INFORMING = 100
_LONGEST_PAUSE = 5.0
_NODES_PER_SECOND = 2000
_ASK_AGAIN_AFTER = 3600.0


class ConditionPublisher:
    def __init__(
        self,
        api: Api,
        rules: RulesApi,
        take_snapshot: Callable[[], Awaitable[DeviceSnapshot]],
        whole_cluster: bool = True,
    ) -> None:
        self._whole_cluster = whole_cluster
        self._api = api
        self._rules = rules
        self._take_snapshot = take_snapshot
        self._refused_until = 0.0
        self._troubles: dict[str, str] = {}

    async def run(
        self,
        node_conditions: Callable[[], Awaitable[NodeConditions | None]],
        is_off: Callable[[], bool],
        interval: float,
    ) -> None:
        """`node_conditions` returns None while another watch is the leader."""
        current = None
        while True:
            size = len(current or ())
            await asyncio.sleep(max(min(interval, _LONGEST_PAUSE), size / _NODES_PER_SECOND))
            if (current := await node_conditions()) is not None:
                await self.publish(current, is_off())

    async def publish(self, node_conditions: NodeConditions, is_off: bool = False) -> None:
        for what, write in (
            ("conditions", self._conditions),
            ("informational taints", self._taints),
        ):
            await asyncio.sleep(0)
            try:
                await write(await self._take_snapshot(), node_conditions, is_off)
            except (ApiError, PlatformError) as error:
                trouble = error.with_rule if isinstance(error, ApiError) else str(error)
                if self._troubles.get(what) != trouble:
                    log.warning("cannot write the %s: %s", what, trouble)
                self._troubles[what] = trouble

    async def _conditions(
        self, snapshot: DeviceSnapshot, node_conditions: NodeConditions, is_off: bool
    ) -> None:
        # Write unhealthy nodes first, because at the start every node needs a write.
        known = [(snapshot.nodes.get(name), it) for name, it in node_conditions.items() if it]
        for node, node_condition in sorted(known, key=lambda each: each[1].healthy is not False):
            if node and not (is_off or _is_hands_off(node)):
                await conditions.write(self._api, node, node_condition)
            elif node and conditions.says_healthy(node) and not node_condition.healthy:
                await conditions.write(self._api, node, conditions.LEFT_ALONE)
        if self._whole_cluster:
            for name, node in snapshot.nodes.items():
                if name not in node_conditions and conditions.says_healthy(node):
                    await conditions.write(self._api, node, conditions.NOT_WATCHED)

    async def _taints(
        self, snapshot: DeviceSnapshot, node_conditions: NodeConditions, is_off: bool
    ) -> None:
        now = asyncio.get_running_loop().time()
        if is_off or self._rules.flaw or snapshot.rules_trouble or now < self._refused_until:
            return
        present = {rule.name: rule for rule in snapshot.rules if rule.mark and not rule.fault}
        wanted = _wanted(snapshot, node_conditions, present)
        for name in present.keys() - wanted.keys():
            await self._rules.delete(present[name])
        try:
            for name in wanted.keys() - present.keys():
                await self._rules.create(wanted[name])
        except ApiError as error:
            if error.status != 422:
                raise
            log.info(
                "this cluster does not support the taint effect None, so no informational taints "
                "are placed"
            )
            self._refused_until = now + _ASK_AGAIN_AFTER


def _wanted(
    snapshot: DeviceSnapshot, node_conditions: NodeConditions, present: Mapping[str, Rule]
) -> dict[str, Rule]:
    open_to_change = {
        name: (node, node_condition)
        for name, node_condition in node_conditions.items()
        if node_condition and (node := snapshot.nodes.get(name)) and not _is_hands_off(node)
    }
    left_alone = snapshot.nodes.keys() - open_to_change.keys()
    kept = [rule for rule in present.values() if rule.mark and rule.mark.node in left_alone]
    due = [
        rule
        for name, (node, node_condition) in open_to_change.items()
        if node_condition.info_taints
        for rule in taints.informing_rules(node, snapshot.devices(name), node_condition.info_taints)
    ]
    # An XID matters more than a missing agent. After that, prefer rules that exist.
    due.sort(key=lambda rule: (not rule.taint.value, rule.name not in present))
    return {rule.name: rule for rule in [*kept, *due][:MOST_INFORMING]}


def _is_hands_off(node: NodeFacts) -> bool:
    blocker = marking_blocker(node)
    return blocker is not None and blocker.why is SkipReason.HANDS_OFF
