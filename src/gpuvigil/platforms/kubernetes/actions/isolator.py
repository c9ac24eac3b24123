"""Keeps work off broken GPUs with a DeviceTaintRule for each device, or else with a cordon."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.injection import TAINT_KEYS
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.core.remediation.quarantine import IsolationState, MarkChange
from gpuvigil.core.text import listed
from gpuvigil.platforms.kubernetes.actions import claims, taints
from gpuvigil.platforms.kubernetes.actions.cordon import reconcile_cordon
from gpuvigil.platforms.kubernetes.actions.device_snapshot import DeviceSnapshot, SlicesByNode
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.actions.taints import Rule
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.restart_targets import cordon_blocker, marking_blocker

_CLAIMS_ARE_KEPT = 30.0
_BLOCKS_THE_OPERATOR = (
    "a taint would keep the GPU Operator's own pods Pending, since their claims do not tolerate "
    "it (`gpuvigil webhook` adds the tolerations)"
)


class KubernetesIsolator(Isolator):
    """Commands that a person runs use `removes_only`.

    They may have fewer permissions than the watch, so they must not choose between a taint and a
    cordon.
    """

    def __init__(
        self,
        api: Api,
        rules: RulesApi,
        take_snapshot: Callable[[], Awaitable[DeviceSnapshot]],
        removes_only: bool = False,
    ) -> None:
        self._api = api
        self._rules = rules
        self._take_snapshot = take_snapshot
        self._removes_only = removes_only
        self._snapshot = DeviceSnapshot((), SlicesByNode(), ())
        self._blocking: dict[str, tuple[set[str] | None, float]] = {}

    async def isolation_state(self) -> IsolationState:
        snapshot = self._snapshot = await self._take_snapshot()
        blockers = {
            name: blocker
            for name, node in snapshot.nodes.items()
            if (blocker := marking_blocker(node) or cordon_blocker(node))
        }
        return IsolationState(
            {name: node.uid for name, node in snapshot.nodes.items()},
            blockers,
            snapshot.marked(),
            in_the_way={
                name
                for name, blocker in blockers.items()
                if blocker.why is SkipReason.PAUSED and snapshot.blocking(name)
            },
        )

    def marks(self) -> dict[str, list[str]]:
        snapshot, found = self._snapshot, {}
        for name in snapshot.marked():
            found[name] = [
                f"{taints.spelled(it.taint)} on {it.selector.device} (rule {it.name})"
                for it in snapshot.blocking(name)
            ]
            if name in snapshot.nodes and snapshot.nodes[name].cordon_is_ours:
                found[name].append("cordon")
        return found

    def holds_whole(self, node: str) -> bool:
        return node in self._snapshot.nodes and self._snapshot.nodes[node].cordon_is_ours

    async def reconcile(
        self, name: str, faults: Sequence[Fault], whole: bool = False
    ) -> AsyncIterator[MarkChange]:
        snapshot = self._snapshot
        node = snapshot.nodes.get(name)
        if node and faults and not self._removes_only:
            changes = self._mark(snapshot, node, faults, whole)
        else:
            changes = self._remove_ended(snapshot, name, faults)
        try:
            async for change in changes:
                yield change
        except ApiError as error:
            raise PlatformError(error.with_rule) from None

    async def _mark(
        self, snapshot: DeviceSnapshot, node: NodeFacts, faults: Sequence[Fault], whole: bool
    ) -> AsyncIterator[MarkChange]:
        """Place new marks before removing old ones, so that a broken GPU always has a mark."""
        fallback = await self._why_no_rules(node, snapshot, faults)
        if (node.pause or cordon_blocker(node)) and fallback != _BLOCKS_THE_OPERATOR:
            return
        if fallback:
            if await reconcile_cordon(self._api, node, faults):
                detail = f"cordoned the whole node as a fallback, because {fallback}"
                yield MarkChange("cordon", "cordon", detail, faults[0])
            outdated = snapshot.blocking(node.name)
        else:
            wanted = {
                it.name: it
                for it in taints.blocking_rules(node, snapshot.devices(node.name), faults)
            }
            async for change in self._create(wanted.values(), snapshot.blocking(node.name)):
                yield change
            outdated = _outdated(snapshot, node.name, wanted, faults)
            if whole and await reconcile_cordon(self._api, node, faults):
                yield MarkChange("cordon", "cordon", "cordoned the node to remediate it", faults[0])
        async for change in self._remove(
            snapshot, node.name, outdated, uncordon=not (fallback or whole)
        ):
            yield change

    def _remove_ended(
        self, snapshot: DeviceSnapshot, name: str, faults: Sequence[Fault]
    ) -> AsyncIterator[MarkChange]:
        device_keys = {fault.device_key for fault in faults}
        ended = [
            it
            for it in snapshot.blocking(name)
            if it.fault and it.fault.device_key not in device_keys
        ]
        return self._remove(snapshot, name, ended, uncordon=not faults)

    async def _create(
        self, wanted: Iterable[Rule], present: Sequence[Rule]
    ) -> AsyncIterator[MarkChange]:
        for rule in wanted:
            there = next((it for it in present if it.name == rule.name), None)
            if there and there.is_intact(rule):
                continue
            if there:
                await self._rules.delete(there)
            if await self._rules.create(rule):
                detail = f"tainted {rule.selector.device} with {taints.spelled(rule.taint)}"
                yield MarkChange("taint", rule.name, detail, rule.fault)

    async def _remove(
        self, snapshot: DeviceSnapshot, name: str, rules: Iterable[Rule], uncordon: bool
    ) -> AsyncIterator[MarkChange]:
        for rule in rules:
            if await self._rules.delete(rule):
                yield MarkChange(
                    "untaint", rule.name, _removal_text(rule, snapshot, name), rule.fault
                )
        node = snapshot.nodes.get(name)
        if uncordon and node and node.mark and await reconcile_cordon(self._api, node, ()):
            fault = next(iter(node.mark.faults), None)
            yield MarkChange("uncordon", "cordon", "uncordoned the node", fault)

    async def _why_no_rules(
        self, node: NodeFacts, snapshot: DeviceSnapshot, faults: Sequence[Fault]
    ) -> str | None:
        has_rules, devices = bool(snapshot.blocking(node.name)), snapshot.devices(node.name)
        if any(node.resources.values()):
            return "its GPUs are allocated by the device plugin, which does not support taints"
        # A DRA driver's ResourceSlices are gone for a moment while it restarts.
        if not devices and not has_rules:
            return "no ResourceSlice lists its GPUs"
        if any(it.pci and not it.gpu for it in faults) and not all(it.pci for it in devices):
            return "the GPU's UUID is unknown, and the slices have no PCI addresses"
        if (error := snapshot.rules_trouble) and error.status != 403:
            # The error may be temporary. It is no reason to cordon the node's healthy GPUs.
            raise PlatformError(str(error))
        if flaw := error.with_rule if error else self._rules.flaw:
            return flaw
        if not claims.runs_the_dra_stack(node):
            return None
        # Claims from before an upgrade lack a newer key. That must not turn an XID into a cordon.
        keys, blocking = (
            {TAINT_KEYS[it.code] for it in faults},
            await self._blocking_keys(node.name),
        )
        if blocking is None:
            return None if has_rules else _BLOCKS_THE_OPERATOR
        return _BLOCKS_THE_OPERATOR if keys & blocking else None

    async def _blocking_keys(self, name: str) -> set[str] | None:
        now = asyncio.get_running_loop().time()
        self._blocking = {node: it for node, it in self._blocking.items() if it[1] > now}
        if name not in self._blocking:
            answer = await claims.blocking_keys(self._api, name)
            self._blocking[name] = answer, now + _CLAIMS_ARE_KEPT
            return answer
        return self._blocking[name][0]


def _outdated(
    snapshot: DeviceSnapshot, node: str, wanted: Mapping[str, Rule], faults: Sequence[Fault]
) -> list[Rule]:
    """Return the rules to delete.

    Keep the rule of a device that has left its slice: it may return.
    """
    unpublished = {it.device_key for it in faults} - {
        it.fault.device_key for it in wanted.values() if it.fault
    }
    published = {device.name for device in snapshot.devices(node)}
    return [
        rule
        for rule in snapshot.blocking(node)
        if rule.name not in wanted
        and (
            rule.selector.device in published
            or (rule.fault and rule.fault.device_key not in unpublished)
        )
    ]


def _removal_text(rule: Rule, snapshot: DeviceSnapshot, node: str) -> str:
    in_slices = (
        f"{taints.spelled(taint)} of the DRA driver"
        for device in snapshot.devices(node)
        if device.name == rule.selector.device
        for taint in device.taints
        if taint.effect != taints.INFORMING
    )
    in_rules = (
        f"{taints.spelled(other.taint)} of the rule {other.name}"
        for other in snapshot.rules
        if not other.mark and other.covers(rule.selector) and other.taint.effect != taints.INFORMING
    )
    others = [*in_slices, *in_rules]
    remains = f" (it still has {listed(others)})" if others else ""
    return f"removed the taint {taints.spelled(rule.taint)} from {rule.selector.device}{remains}"
