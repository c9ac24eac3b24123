"""A cluster as a platform. It only reads."""

from datetime import UTC, datetime

from gpuvigil.core.causes import Testimony
from gpuvigil.core.inventory import Exporter, Inventory, Node
from gpuvigil.core.scrape import Failure, Page
from gpuvigil.platforms.kubernetes.inventory import Facts, Settings, take_inventory
from gpuvigil.platforms.kubernetes.listing import list_facts
from gpuvigil.platforms.kubernetes.reach import Reach
from gpuvigil.platforms.kubernetes.stack import Stack


class Cluster:
    def __init__(self, reach: Reach, settings: Settings, exporter_selector: str | None) -> None:
        self.reach = reach
        self.stacks: dict[str, Stack] = {}
        self._settings = settings
        self._exporter_selector = exporter_selector

    async def facts(self) -> Facts:
        return await list_facts(self.reach.api, self._exporter_selector)

    async def inventory(self) -> Inventory:
        facts = await self.facts()
        inventory, self.stacks = take_inventory(facts, self._settings, datetime.now(UTC))
        return inventory

    async def scrape(self, node: Node) -> Page | Failure:
        assert isinstance(node.source, Exporter)
        return await self.reach.scrape(self.stacks[node.name], node.source.url)

    async def inquire(self, node: Node) -> Testimony:
        return await self.reach.inquire(self.stacks[node.name])
