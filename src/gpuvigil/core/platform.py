"""What a platform does for the code that looks at a fleet."""

from typing import Protocol

from gpuvigil.core.causes import Testimony
from gpuvigil.core.inventory import Inventory, Node
from gpuvigil.core.scrape import Failure, Page


class Platform(Protocol):
    """Trouble in reaching something is a value, never an exception."""

    async def inventory(self) -> Inventory: ...

    async def scrape(self, node: Node) -> Page | Failure: ...

    async def inquire(self, node: Node) -> Testimony | None:
        """Ask behind a dark exporter. None where there is nobody to ask."""
