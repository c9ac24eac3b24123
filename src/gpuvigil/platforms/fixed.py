"""A platform whose nodes are known from the start and reached directly."""

from dataclasses import dataclass

from gpuvigil.clients.access import Access
from gpuvigil.clients.exporter import scrape
from gpuvigil.clients.http import Http
from gpuvigil.core.inventory import Exporter, Inventory, Node
from gpuvigil.core.scrape import Failure, Page


@dataclass(frozen=True)
class FixedPlatform:
    known: Inventory
    http: Http
    access: Access

    async def inventory(self) -> Inventory:
        return self.known

    async def scrape(self, node: Node) -> Page | Failure:
        assert isinstance(node.source, Exporter)
        return await scrape(self.http, node.source.url, self.access)

    async def inquire(self, node: Node) -> None:
        return None
