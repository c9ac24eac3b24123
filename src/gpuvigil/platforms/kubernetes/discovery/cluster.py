"""A cluster as a platform. Only `restart` changes anything."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import News
from gpuvigil.core.model.agent_report import Silence, Witness
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.inventory import Agent, Exporter, Inventory, Node
from gpuvigil.core.model.restart_targets import Unit
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.monitoring.causes import Testimony
from gpuvigil.platforms.kubernetes.actions.device_snapshot import Layout, mirrored_layout
from gpuvigil.platforms.kubernetes.actions.taints import Rule
from gpuvigil.platforms.kubernetes.client.api import ApiError
from gpuvigil.platforms.kubernetes.client.informer import Mirror
from gpuvigil.platforms.kubernetes.discovery import listing
from gpuvigil.platforms.kubernetes.discovery.inventory import Facts, Settings, take_inventory
from gpuvigil.platforms.kubernetes.discovery.memory import exporter_memory
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.operand_pods import Stack
from gpuvigil.platforms.kubernetes.discovery.pod_client import Reach

Kept = TypeVar("Kept")


class Cluster:
    def __init__(
        self,
        reach: Reach,
        settings: Settings,
        exporter_selector: str | None,
        home: str,
        command: RestartCommand | None = None,
    ) -> None:
        self.home = home
        """Our pod's namespace, or else `default`."""
        self.api = reach.api
        self._reach = reach
        self._settings = settings
        self._selector = exporter_selector
        self._command = command
        self._stacks: dict[str, Stack] = {}
        self._mirrors: list[Mirror[Any]] = []

    def mirrors(self, window: float) -> list[Mirror[Any]]:
        """While the caller runs these, an inventory costs no request."""

        async def given(collection: listing.Collection[Kept]) -> listing.Collection[Kept]:
            return collection

        fixed = (listing.NODES, *listing.pod_collections(self._selector))
        self._mirrors = [Mirror(self.api, partial(given, it), window) for it in fixed]  # type: ignore[arg-type]
        self._mirrors.append(Mirror(self.api, partial(listing.slice_collection, self.api), window))
        return self._mirrors

    async def layout(self, rules: Mirror[Rule]) -> Layout:
        """From the mirrors, which must be running. Raises PlatformError."""
        return await mirrored_layout(self._mirrors[0], self._mirrors[-1], rules)

    def mirrored_nodes(self) -> list[NodeFacts]:
        return [*(self._mirrors[0].items or {}).values()]

    def uid_of(self, name: str) -> str:
        return self._stacks[name].node.uid if name in self._stacks else ""

    async def inventory(self) -> Inventory:
        if not self._mirrors:
            inventory, self._stacks = self._take(await listing.list_facts(self.api, self._selector))
            return inventory
        await asyncio.gather(*(mirror.tried.wait() for mirror in self._mirrors))
        nodes, *pods, slices = self._mirrors
        all_pods = _items(pods)
        distinct = all_pods if isinstance(all_pods, Finding) else listing.distinct(all_pods)
        inventory, self._stacks = self._take(Facts(_items([nodes]), distinct, _items([slices])))
        troubles = (mirror.trouble for mirror in self._mirrors if mirror.trouble)
        return replace(inventory, findings=tuple(dict.fromkeys((*inventory.findings, *troubles))))

    async def scrape(self, node: Node) -> Page | Failure:
        assert isinstance(node.source, Exporter)
        return await self._reach.scrape(self._stack(node), node.source.url)

    async def inquire(self, node: Node) -> Testimony:
        return await self._reach.inquire(self._stack(node))

    async def hear(self, node: Node, agent: Agent, news: News | None = None) -> Witness | Silence:
        return await self._reach.hear(self._stack(node), agent, news)

    def remember(self, machines: Mapping[str, str]) -> None:
        self._settings = replace(self._settings, remembered=machines)

    async def memory(self) -> Mapping[str, float]:
        pods = [
            it.exporter for it in self._stacks.values() if it.exporter and not it.exporter.trouble
        ]
        return await exporter_memory(self.api, pods)

    async def recheck(self, node: Node) -> Node | None:
        inventory, stacks = self._take(
            await listing.list_facts(self.api, self._selector, node.name)
        )
        if inventory.findings:
            raise PlatformError(inventory.findings[0].evidence)
        self._stacks |= stacks
        return inventory.nodes[0] if inventory.nodes else None

    async def evidence(self, node: Node) -> dict[str, str]:
        url = node.source.url if isinstance(node.source, Exporter) else None
        return await self._reach.evidence(self._stack(node), url)

    async def restart(self, node: Node, unit: Unit) -> bool:
        if unit.identity is None:
            if not self._command:
                raise PlatformError("the host's hostengine needs --restart-command")
            await self._command.restart(node, unit.role)
            return True
        # With the pod's own grace period: killing an exporter has frozen GPUs.
        options = {"preconditions": {"uid": unit.identity}}
        namespace, _, name = unit.name.partition("/")
        try:
            await self.api.write(
                "DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}", "pods", options
            )
        except ApiError as error:
            if error.status in (404, 409):
                return False
            raise PlatformError(f"cannot delete {unit.name}: {error.with_rule}") from None
        return True

    def _take(self, facts: Facts) -> tuple[Inventory, dict[str, Stack]]:
        return take_inventory(facts, self._settings, datetime.fromtimestamp(self.api.now(), UTC))

    def _stack(self, node: Node) -> Stack:
        """A look that is under way may ask for a node that has just left."""
        return self._stacks.get(node.name) or Stack(NodeFacts(node.name))


def _items(mirrors: Sequence[Mirror[Kept]]) -> list[Kept] | Finding:
    """A finding only if something was never listed at all."""
    for mirror in mirrors:
        if mirror.items is None and mirror.trouble:
            return mirror.trouble
    return [item for mirror in mirrors for item in (mirror.items or {}).values()]
