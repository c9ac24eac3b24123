"""Reads a Kubernetes cluster for `audit` and `watch`. Only `restart` changes anything."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import LongPoll
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.inventory import Agent, Exporter, Inventory, Node
from gpuvigil.core.model.restart_targets import Component
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.monitoring.causes import Diagnostics
from gpuvigil.platforms.kubernetes.actions.device_snapshot import (
    DeviceSnapshot,
    SlicesByNode,
    cached_snapshot,
)
from gpuvigil.platforms.kubernetes.actions.taints import Rule
from gpuvigil.platforms.kubernetes.client.api import ApiError
from gpuvigil.platforms.kubernetes.client.informer import Informer
from gpuvigil.platforms.kubernetes.discovery import listing
from gpuvigil.platforms.kubernetes.discovery.inventory import (
    Facts,
    InventoryCache,
    InventoryOptions,
    take_inventory,
)
from gpuvigil.platforms.kubernetes.discovery.memory import exporter_memory
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts
from gpuvigil.platforms.kubernetes.discovery.operand_pods import OperandPods
from gpuvigil.platforms.kubernetes.discovery.pod_client import PodClient

Kept = TypeVar("Kept")


class KubernetesCluster:
    def __init__(
        self,
        pod_client: PodClient,
        settings: InventoryOptions,
        exporter_selector: str | None,
        home: str,
        command: RestartCommand | None = None,
    ) -> None:
        self.home = home
        """Our pod's namespace, or else `default`."""
        self.api = pod_client.api
        self._pod_client = pod_client
        self._settings = settings
        self._selector = exporter_selector
        self._command = command
        self._operands_by_node: dict[str, OperandPods] = {}
        self._informers: list[Informer[Any]] = []
        self._slices = SlicesByNode()
        self._cache = InventoryCache()
        # A large fleet's inventory would stall the loop. One thread, since it changes the cache.
        self._thread = ThreadPoolExecutor(1)

    def informers(self, window: float) -> list[Informer[Any]]:
        """Create the informers. While the caller runs them, an inventory sends no request."""

        async def given(collection: listing.Collection[Kept]) -> listing.Collection[Kept]:
            return collection

        fixed = (listing.NODES, *listing.pod_collections(self._selector))
        self._informers = [Informer(self.api, partial(given, it), window) for it in fixed]  # type: ignore[arg-type]
        self._informers.append(
            Informer(self.api, partial(listing.slice_collection, self.api), window)
        )
        return self._informers

    async def snapshot(self, rules: Informer[Rule]) -> DeviceSnapshot:
        """Take a snapshot from the informers, which must be running. Raises PlatformError."""
        nodes, *_, slices = self._informers
        snapshot = await cached_snapshot(nodes, slices, rules, self._slices)
        self._slices = snapshot.slices
        return snapshot

    def cached_nodes(self) -> list[NodeFacts]:
        return [*(self._informers[0].items or {}).values()]

    def uid_of(self, name: str) -> str:
        return self._operands_by_node[name].node.uid if name in self._operands_by_node else ""

    async def inventory(self) -> Inventory:
        if not self._informers:
            inventory, self._operands_by_node = self._take(
                await listing.list_facts(self.api, self._selector)
            )
            return inventory
        await asyncio.gather(*(informer.tried.wait() for informer in self._informers))
        nodes, *pods, slices = self._informers
        all_pods = _items(pods)
        distinct = all_pods if isinstance(all_pods, Finding) else listing.distinct(all_pods)
        facts = Facts(_items([nodes]), distinct, _items([slices]))
        troubles = [informer.trouble for informer in self._informers if informer.trouble]
        inventory, self._operands_by_node = await asyncio.get_running_loop().run_in_executor(
            self._thread, self._cache.take, facts, self._settings, self._now()
        )
        return replace(inventory, findings=tuple(dict.fromkeys((*inventory.findings, *troubles))))

    async def scrape(self, node: Node) -> Page | Failure:
        assert isinstance(node.source, Exporter)
        return await self._pod_client.scrape(self._operands(node), node.source.url)

    async def collect_diagnostics(self, node: Node) -> Diagnostics:
        return await self._pod_client.collect_diagnostics(self._operands(node))

    async def fetch_report(
        self, node: Node, agent: Agent, long_poll: LongPoll | None = None
    ) -> ReceivedReport | AgentUnreachable:
        return await self._pod_client.fetch_report(self._operands(node), agent, long_poll)

    def remember(self, machines: Mapping[str, str]) -> None:
        self._settings = replace(self._settings, remembered=machines)

    async def memory(self) -> Mapping[str, float]:
        pods = [
            it.exporter
            for it in self._operands_by_node.values()
            if it.exporter and not it.exporter.trouble
        ]
        return await exporter_memory(self.api, pods)

    async def recheck(self, node: Node) -> Node | None:
        inventory, operands_by_node = self._take(
            await listing.list_facts(self.api, self._selector, node.name)
        )
        if inventory.findings:
            raise PlatformError(inventory.findings[0].evidence)
        self._operands_by_node |= operands_by_node
        return inventory.nodes[0] if inventory.nodes else None

    async def evidence(self, node: Node) -> dict[str, str]:
        url = node.url
        return await self._pod_client.evidence(self._operands(node), url)

    async def restart(self, node: Node, component: Component) -> bool:
        if component.identity is None:
            if not self._command:
                raise PlatformError("the host's hostengine needs --restart-command")
            await self._command.restart(node, component.role)
            return True
        # Use the pod's own grace period. Killing an exporter is known to freeze GPUs.
        options = {"preconditions": {"uid": component.identity}}
        namespace, _, name = component.name.partition("/")
        try:
            await self.api.write(
                "DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}", "pods", options
            )
        except ApiError as error:
            if error.status in (404, 409):
                return False
            raise PlatformError(f"cannot delete {component.name}: {error.with_rule}") from None
        return True

    def _take(self, facts: Facts) -> tuple[Inventory, dict[str, OperandPods]]:
        return take_inventory(facts, self._settings, self._now())

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self.api.now(), UTC)

    def _operands(self, node: Node) -> OperandPods:
        """A running check may ask for a node that has just been deleted."""
        return self._operands_by_node.get(node.name) or OperandPods(NodeFacts(node.name))


def _items(informers: Sequence[Informer[Kept]]) -> list[Kept] | Finding:
    """Return all items, or a finding if an informer has never listed its objects."""
    for informer in informers:
        if informer.items is None and informer.trouble:
            return informer.trouble
    return [item for informer in informers for item in (informer.items or {}).values()]
