"""Reads a Slurm cluster for `audit` and `watch`. Only `restart` changes anything."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import LongPoll, Restarter
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Agent, Inventory, Node
from gpuvigil.core.model.restart_targets import Component, Refusal, SkipReason
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.monitoring.causes import Diagnostics
from gpuvigil.core.text import counted
from gpuvigil.formats.slurm.nodes import SlurmNode
from gpuvigil.platforms.direct import DirectPlatform
from gpuvigil.platforms.slurm.exporter_discovery import ExporterDiscovery
from gpuvigil.platforms.slurm.exporter_match import match_exporters
from gpuvigil.platforms.slurm.node_names import NodeNameResolver, by_host_name
from gpuvigil.platforms.slurm.nodes import NodeDefaults, gpu_nodes, node_of, on_its_host
from gpuvigil.platforms.slurm.service import Service

_ALSO_FOR_DRAINS = (SkipReason.HANDS_OFF, SkipReason.PAUSED)
_ASK_SLURM = (
    "Check that `scontrol ping` and `scontrol show node` work for this user. If slurmctld is "
    "slow, raise `--timeout`. To audit without Slurm, choose another `--platform` or name the "
    "exporters."
)


class Records(Protocol):
    async def nodes(self) -> Mapping[str, SlurmNode]: ...

    async def node(self, name: str) -> SlurmNode | None: ...


@dataclass
class SlurmCluster(DirectPlatform):
    slurm: Records
    settings: NodeDefaults
    discovery: ExporterDiscovery | None = None
    """None on bare metal, where each exporter is at its node's own address."""
    kubernetes: Restarter | None = None
    """The Kubernetes cluster that Slurm runs on, if we may ask it."""
    command: RestartCommand | None = None
    _records: Mapping[str, SlurmNode] = field(default_factory=dict)
    _hosts: dict[str, Node] = field(default_factory=dict)
    _remembered: Collection[str] = ()

    async def inventory(self) -> Inventory:
        findings: tuple[Finding, ...] = ()
        try:
            self._records = await self.slurm.nodes()
        except PlatformError as error:
            # A watch goes on with the nodes that it knew.
            findings = (Finding(Code.NO_ACCESS, str(error), _ASK_SLURM),)
        names = NodeNameResolver(self._records.values())
        ways = await self._find_hosts(self.kubernetes, names) if self.kubernetes else []
        records = gpu_nodes(self._records.values(), {*self._remembered, *self._hosts})
        source = "Slurm's GPU nodes"
        if self.discovery and not (self._hosts or gpu_nodes(records)):
            records, source = [*self._records.values()], "Slurm's nodes, which list no GPU as GRES"

        nodes = [self._node(record, self._hosts.get(record.name)) for record in records]
        urls = {it.name: url for it in nodes if it.name not in self._hosts and (url := it.url)}
        if self.discovery and (urls or not nodes):
            found = await self.discovery.find(urls)
            others = [node for node in nodes if node.name not in urls]
            seen = match_exporters(
                [node for node in nodes if node.name in urls], others, found, names
            )
            nodes, findings = [*others, *seen.nodes], (*findings, *seen.findings)
            where = " and ".join(["their own addresses"] * bool(found.direct) + found.ways)
            where = where or f"the Service {self.discovery.service.url}"
            ways.append(f"{seen.tally} seen through {where} ({self.discovery.why})")
        elif urls:
            ways.append(f"{counted(len(urls), 'exporter')} asked at the nodes' own addresses")
        return Inventory("slurm", "; ".join((source, *ways)), tuple(nodes), findings)

    async def scrape(self, node: Node) -> Page | Failure:
        if hosted := self._hosted(node):
            return await hosted[0].scrape(hosted[1])
        if service := self._service_before(node):
            return await service.page_of({gpu.uuid for gpu in node.known_gpus})
        return await super().scrape(node)

    async def collect_diagnostics(self, node: Node) -> Diagnostics | None:
        return (
            await hosted[0].collect_diagnostics(hosted[1])
            if (hosted := self._hosted(node))
            else None
        )

    async def fetch_report(
        self, node: Node, agent: Agent, long_poll: LongPoll | None = None
    ) -> ReceivedReport | AgentUnreachable:
        if hosted := self._hosted(node):
            return await hosted[0].fetch_report(hosted[1], agent, long_poll)
        if self._service_before(node):
            return AgentUnreachable(
                "its agent cannot be asked through a Service, where any node may answer"
            )
        record = self._records.get(node.name)
        return await super().fetch_report(
            node, by_host_name(agent, record) if record else agent, long_poll
        )

    def remember(self, machines: Mapping[str, str]) -> None:
        self._remembered = set(machines)

    async def memory(self) -> Mapping[str, float]:
        used = await self.kubernetes.memory() if self.kubernetes and self._hosts else {}
        return {name: used[host.name] for name, host in self._hosts.items() if host.name in used}

    async def recheck(self, node: Node) -> Node | None:
        if node.name not in self._records:
            return node
        if not (record := await self.slurm.node(node.name)):
            return None
        if hosted := self._hosted(node):
            host = await hosted[0].recheck(hosted[1])
            return host and self._node(record, host)
        fresh = self._node(record, None)
        is_elsewhere = self.discovery and fresh.url not in (None, node.url)
        return node if is_elsewhere else fresh

    async def evidence(self, node: Node) -> dict[str, str]:
        hosted = self._hosted(node)
        return await (hosted[0].evidence(hosted[1]) if hosted else super().evidence(node))

    async def restart(self, node: Node, component: Component) -> bool:
        if hosted := self._hosted(node):
            return await hosted[0].restart(hosted[1], component)
        assert self.command
        await self.command.restart(node, component.role)
        return True

    def address_of(self, node: str) -> str:
        return self._records[node].address if node in self._records else node

    def blockers(self) -> dict[str, Refusal]:
        """Return the nodes where Kubernetes forbids a change: hands-off, or a driver upgrade."""
        blockers = {name: host.restart_targets.blocker for name, host in self._hosts.items()}
        return {name: it for name, it in blockers.items() if it and it.why in _ALSO_FOR_DRAINS}

    async def _find_hosts(self, kubernetes: Restarter, names: NodeNameResolver) -> list[str]:
        inventory = await kubernetes.inventory()
        if inventory.findings:
            return [f"Kubernetes cannot be used ({inventory.findings[0].evidence})"]
        owners = [(names.node_at(host.name), host) for host in inventory.nodes]
        claims = Counter(owner for owner, _ in owners)
        self._hosts = {owner: host for owner, host in owners if owner and claims[owner] == 1}
        return [f"{counted(len(self._hosts), 'node')} found in Kubernetes, {inventory.detected_by}"]

    def _node(self, record: SlurmNode, host: Node | None) -> Node:
        node = node_of(record, self.settings)
        return on_its_host(node, record, host) if host else node

    def _hosted(self, node: Node) -> tuple[Restarter, Node] | None:
        """Return the Kubernetes platform and the node under its Kubernetes name, if it has one."""
        host = self._hosts.get(node.name)
        return (
            (self.kubernetes, replace(node, name=host.name)) if self.kubernetes and host else None
        )

    def _service_before(self, node: Node) -> Service | None:
        is_behind = self.discovery and node.known_gpus and node.url == self.discovery.service.url
        return self.discovery.service if self.discovery and is_behind else None
