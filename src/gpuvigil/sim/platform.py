"""Simulated hosts as a platform, whose hostengines and exporters take time to restart."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuvigil.clients import agent as agents
from gpuvigil.clients import exporter
from gpuvigil.clients.access import Access
from gpuvigil.clients.hostengine import ask_hostengine
from gpuvigil.clients.http import Http
from gpuvigil.core.interfaces import LongPoll, StoredLedger
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Agent, Exporter, Inventory, Node
from gpuvigil.core.model.restart_targets import Component, RestartTargets, Role
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.monitoring.causes import Diagnostics
from gpuvigil.sim.agent import SimAgent
from gpuvigil.sim.host import SimHost

_ROLES = (Role.HOSTENGINE, Role.EXPORTER)
_NOT_RUNNING = Finding(Code.EXPORTER_MISSING, "its exporter is not running", "Wait for it.")


@dataclass
class Process:
    number: int = 0
    stopping: bool = False
    running: bool = True
    since: float = float("-inf")


@dataclass
class SimPlatform:
    """The hosts' servers must be up, unless a subclass reaches them in another way."""

    hosts: Sequence[SimHost]
    http: Http
    gpus_per_host: int
    stop_time: float = 0.5
    start_time: float = 0.5
    grace: float = 0.0
    agents: Mapping[str, SimAgent] = field(default_factory=dict)
    processes: dict[tuple[str, Role], Process] = field(init=False)

    def __post_init__(self) -> None:
        self.by_name = {host.name: host for host in self.hosts}
        self.processes = {(name, role): Process() for name in self.by_name for role in _ROLES}

    async def inventory(self) -> Inventory:
        return Inventory("demo", "a simulated fleet", tuple(map(self.node, self.hosts)))

    async def scrape(self, node: Node) -> Page | Failure:
        return await exporter.scrape(self.http, self.by_name[node.name].exporter.url, Access())

    async def collect_diagnostics(self, node: Node) -> Diagnostics | None:
        address = self.by_name[node.name].hostengine.address
        return Diagnostics(await ask_hostengine(*address, self.http.timeout))

    async def fetch_report(
        self, node: Node, agent: Agent, long_poll: LongPoll | None = None
    ) -> ReceivedReport | AgentUnreachable:
        return await agents.fetch_report(self.http, agent, Access(), long_poll)

    def remember(self, machines: Mapping[str, str]) -> None:
        """Nothing to do: a simulated host stays in the fleet."""

    async def memory(self) -> Mapping[str, float]:
        return {}

    async def recheck(self, node: Node) -> Node | None:
        return self.node(self.by_name[node.name])

    async def evidence(self, node: Node) -> dict[str, str]:
        host = self.by_name[node.name]
        return {"hostengine log": host.hostengine_log, "exporter log": host.exporter_log}

    async def restart(self, node: Node, component: Component) -> bool:
        process, host = self.processes[node.name, component.role], self.by_name[node.name]
        if process.stopping or str(process.number) != component.identity:
            return False
        loop = asyncio.get_running_loop()

        def stopped() -> None:
            process.number, process.stopping, process.since = process.number + 1, False, loop.time()
            loop.call_later(self.start_time, started)

        def started() -> None:
            process.running, process.since = True, loop.time()
            host.start_hostengine() if component.role is Role.HOSTENGINE else host.start_exporter()

        process.stopping, process.running, process.since = True, False, loop.time()
        loop.call_later(self.stop_time, stopped)
        return True

    def node(self, host: SimHost) -> Node:
        processes = {role: self.processes[host.name, role] for role in _ROLES}
        own, now = processes[Role.EXPORTER], asyncio.get_running_loop().time()
        young = any(now - process.since < self.grace for process in processes.values())
        return Node(
            host.name,
            Exporter(host.exporter.url) if own.running else None,
            self.gpus_per_host,
            "the simulation",
            findings=() if own.running else (_NOT_RUNNING,),
            starting="it is starting" if young else None,
            agent=Agent(self.agents[host.name].url, is_ours=True)
            if host.name in self.agents
            else None,
            restart_targets=RestartTargets(
                tuple(
                    Component(role, f"{host.name}-{role}", str(process.number))
                    for role, process in processes.items()
                    if not process.stopping
                ),
                frozenset(role for role, process in processes.items() if process.running),
                hostengine_is_separate=True,
                run=str(own.number),
            ),
        )


@dataclass
class MemoryStore:
    """A ledger in memory, and a leader election that is always won."""

    text: str | None = None
    writes: int = 0
    switched_off: str | None = None
    held: bool = True
    documents: dict[str, bytes] = field(default_factory=dict)

    async def load(self) -> StoredLedger:
        return StoredLedger(self.text, str(self.writes), self.switched_off)

    async def save(self, text: str, revision: str | None) -> bool:
        if revision != str(self.writes):
            return False
        self.text, self.writes = text, self.writes + 1
        return True

    async def read_document(self, name: str) -> bytes | None:
        return self.documents.get(name)

    async def write_document(self, name: str, data: bytes) -> None:
        self.documents[name] = data

    async def keep(self) -> None:
        await asyncio.Event().wait()

    async def has_fleet(self, name: str) -> bool:
        return False
