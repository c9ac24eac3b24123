"""Keeps work off a cluster's broken GPUs: by a rule for each device, or else by a cordon."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Marker
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.restart_targets import Why
from gpuvigil.core.remediation.quarantine import Change, Survey
from gpuvigil.core.text import listed
from gpuvigil.platforms.kubernetes.actions import claims, taints
from gpuvigil.platforms.kubernetes.actions.cordon import settle_cordon
from gpuvigil.platforms.kubernetes.actions.device_snapshot import Layout
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.actions.taints import Rule
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.restart_targets import cordon_veto, marking_veto

_CLAIMS_ARE_KEPT = 30.0
_HOLDS_UP_THE_OPERATOR = (
    "a taint would keep the GPU Operator's own pods Pending, since their claims are not seen to "
    "tolerate it (`gpuvigil webhook` adds that)"
)


class ClusterMarker(Marker):
    """A person's view can be narrower than the watch's, and must not choose between the means.
    So theirs is `lifts_only`."""

    def __init__(
        self,
        api: Api,
        rules: RulesApi,
        look: Callable[[], Awaitable[Layout]],
        lifts_only: bool = False,
    ) -> None:
        self._api = api
        self._rules = rules
        self._look = look
        self._lifts_only = lifts_only
        self._layout = Layout((), (), ())
        self._tolerant: dict[str, tuple[bool | None, float]] = {}

    async def survey(self) -> Survey:
        layout = self._layout = await self._look()
        vetoes = {
            name: marking_veto(node) or cordon_veto(node) for name, node in layout.nodes.items()
        }
        return Survey(
            {name: node.uid for name, node in layout.nodes.items()},
            {name: veto for name, veto in vetoes.items() if veto},
            layout.marked(),
            in_the_way={
                name
                for name, veto in vetoes.items()
                if veto and veto.why is Why.PAUSED and layout.blocking(name)
            },
        )

    def marks(self) -> dict[str, list[str]]:
        layout, found = self._layout, {}
        for name in layout.marked():
            found[name] = [
                f"{taints.spelled(it.taint)} on {it.selector.device} (rule {it.name})"
                for it in layout.blocking(name)
            ]
            if name in layout.nodes and layout.nodes[name].cordon_is_ours:
                found[name].append("cordon")
        return found

    async def settle(self, name: str, faults: Sequence[Fault]) -> AsyncIterator[Change]:
        layout = self._layout
        node = layout.nodes.get(name)
        if node and faults and not self._lifts_only:
            changes = self._mark(layout, node, faults)
        else:
            changes = self._lift(layout, name, faults)
        try:
            async for change in changes:
                yield change
        except ApiError as error:
            raise PlatformError(error.with_rule) from None

    async def _mark(
        self, layout: Layout, node: NodeFacts, faults: Sequence[Fault]
    ) -> AsyncIterator[Change]:
        """What is new comes before what goes, so that a GPU is never bare in between."""
        fallback = await self._why_no_rules(node, layout, faults)
        if (node.pause or cordon_veto(node)) and fallback != _HOLDS_UP_THE_OPERATOR:
            return
        if fallback:
            if await settle_cordon(self._api, node, faults):
                detail = f"cordoned the whole node as a fallback, because {fallback}"
                yield Change("cordon", "cordon", detail, faults[0])
            outdated = layout.blocking(node.name)
        else:
            wanted = {
                it.name: it for it in taints.blocking_rules(node, layout.devices(node.name), faults)
            }
            async for change in self._create(wanted.values(), layout.blocking(node.name)):
                yield change
            outdated = _outdated(layout, node.name, wanted, faults)
        async for change in self._remove(layout, node.name, outdated, uncordon=not fallback):
            yield change

    def _lift(self, layout: Layout, name: str, faults: Sequence[Fault]) -> AsyncIterator[Change]:
        places = {fault.place for fault in faults}
        ended = [it for it in layout.blocking(name) if it.fault and it.fault.place not in places]
        return self._remove(layout, name, ended, uncordon=not faults)

    async def _create(
        self, wanted: Iterable[Rule], present: Sequence[Rule]
    ) -> AsyncIterator[Change]:
        for rule in wanted:
            there = next((it for it in present if it.name == rule.name), None)
            if there and there.is_intact(rule):
                continue
            if there:
                await self._rules.delete(there)
            if await self._rules.create(rule):
                detail = f"tainted {rule.selector.device} with {taints.spelled(rule.taint)}"
                yield Change("taint", rule.name, detail, rule.fault)

    async def _remove(
        self, layout: Layout, name: str, rules: Iterable[Rule], uncordon: bool
    ) -> AsyncIterator[Change]:
        for rule in rules:
            if await self._rules.delete(rule):
                yield Change("untaint", rule.name, _lifted(rule, layout, name), rule.fault)
        node = layout.nodes.get(name)
        if uncordon and node and node.mark and await settle_cordon(self._api, node, ()):
            fault = next(iter(node.mark.faults), None)
            yield Change("uncordon", "cordon", "uncordoned the node", fault)

    async def _why_no_rules(
        self, node: NodeFacts, layout: Layout, faults: Sequence[Fault]
    ) -> str | None:
        has_rules, devices = bool(layout.blocking(node.name)), layout.devices(node.name)
        if any(node.resources.values()):
            return "its GPUs are handed out by the device plugin, which knows no taints"
        # A DRA driver that restarts takes its slices with it for a moment.
        if not devices and not has_rules:
            return "no ResourceSlice lists its GPUs"
        if any(it.pci and not it.gpu for it in faults) and not all(it.pci for it in devices):
            return "the GPU cannot tell its UUID, and the slices have no PCI addresses"
        if (error := layout.rules_trouble) and error.status != 403:
            # It may pass, and is no reason to take the node's other GPUs too.
            raise PlatformError(str(error))
        if flaw := error.with_rule if error else self._rules.flaw:
            return flaw
        if not claims.runs_the_dra_stack(node):
            return None
        tolerant = await self._claims_tolerate(node.name)
        return None if tolerant or (tolerant is None and has_rules) else _HOLDS_UP_THE_OPERATOR

    async def _claims_tolerate(self, name: str) -> bool | None:
        now = asyncio.get_running_loop().time()
        self._tolerant = {node: it for node, it in self._tolerant.items() if it[1] > now}
        if name not in self._tolerant:
            answer = await claims.claims_tolerate(self._api, name)
            self._tolerant[name] = answer, now + _CLAIMS_ARE_KEPT
            return answer
        return self._tolerant[name][0]


def _outdated(
    layout: Layout, node: str, wanted: Mapping[str, Rule], faults: Sequence[Fault]
) -> list[Rule]:
    """A device that is out of its slice just now may be back at any moment, so its rule stays."""
    unpublished = {it.place for it in faults} - {
        it.fault.place for it in wanted.values() if it.fault
    }
    published = {device.name for device in layout.devices(node)}
    return [
        rule
        for rule in layout.blocking(node)
        if rule.name not in wanted
        and (
            rule.selector.device in published
            or (rule.fault and rule.fault.place not in unpublished)
        )
    ]


def _lifted(rule: Rule, layout: Layout, node: str) -> str:
    in_slices = (
        f"{taints.spelled(taint)} of the DRA driver"
        for device in layout.devices(node)
        if device.name == rule.selector.device
        for taint in device.taints
        if taint.effect != taints.INFORMING
    )
    in_rules = (
        f"{taints.spelled(other.taint)} of the rule {other.name}"
        for other in layout.rules
        if not other.mark and other.covers(rule.selector) and other.taint.effect != taints.INFORMING
    )
    others = [*in_slices, *in_rules]
    remains = f" (it still has {listed(others)})" if others else ""
    return f"lifted {taints.spelled(rule.taint)} from {rule.selector.device}{remains}"
