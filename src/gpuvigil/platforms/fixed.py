"""A platform whose nodes are known from the start and reached directly."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gpuvigil.clients import exporter
from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http
from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.core.controls import Controls, Refusal, Unit, Why
from gpuvigil.core.inventory import Exporter, Inventory, Node
from gpuvigil.core.scrape import Failure, Page

_NO_COMMAND = Controls(veto=Refusal(Why.NOT_OURS, "give --restart-command to have it restarted"))


@dataclass
class FixedPlatform:
    known: Inventory
    http: Http
    access: Access
    command: RestartCommand | None = None

    def __post_init__(self) -> None:
        controls = self.command.controls() if self.command else _NO_COMMAND
        self._nodes = {node.name: replace(node, controls=controls) for node in self.known.nodes}

    async def inventory(self) -> Inventory:
        return replace(self.known, nodes=tuple(self._nodes.values()))

    async def scrape(self, node: Node) -> Page | Failure:
        assert isinstance(node.source, Exporter)
        return await exporter.scrape(self.http, node.source.url, self.access)

    async def inquire(self, node: Node) -> None:
        return None

    def remember(self, machines: Mapping[str, str]) -> None:
        """A target never leaves by itself."""

    async def memory(self) -> Mapping[str, float]:
        return {}

    async def recheck(self, node: Node) -> Node | None:
        return self._nodes.get(node.name)

    async def evidence(self, node: Node) -> dict[str, str]:
        assert isinstance(node.source, Exporter)
        return await exporter.page_evidence(self.http.request(node.source.url, self.access))

    async def restart(self, node: Node, unit: Unit) -> bool:
        assert self.command
        await self.command.restart(node, unit.role)
        return True
