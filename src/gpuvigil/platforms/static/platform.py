"""Checks a list of exporters, each at its own address."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.core.model.inventory import Inventory, Node
from gpuvigil.core.model.restart_targets import Component
from gpuvigil.platforms.direct import NO_COMMAND, DirectPlatform


@dataclass
class StaticPlatform(DirectPlatform):
    known: Inventory
    command: RestartCommand | None = None

    def __post_init__(self) -> None:
        self.update(self.known)

    def update(self, inventory: Inventory) -> None:
        restart_targets = self.command.restart_targets() if self.command else NO_COMMAND
        self.known = inventory
        self.nodes = {
            node.name: replace(node, restart_targets=restart_targets) for node in inventory.nodes
        }

    async def inventory(self) -> Inventory:
        return replace(self.known, nodes=tuple(self.nodes.values()))

    async def collect_diagnostics(self, node: Node) -> None:
        return None

    def remember(self, machines: Mapping[str, str]) -> None:
        """Nothing to do: the list says which targets there are."""

    async def memory(self) -> Mapping[str, float]:
        return {}

    async def recheck(self, node: Node) -> Node | None:
        return self.nodes.get(node.name)

    async def restart(self, node: Node, component: Component) -> bool:
        assert self.command
        await self.command.restart(node, component.role)
        return True
