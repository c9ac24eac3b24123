"""Runs the user's `--restart-command`."""

from gpuvigil.clients.user_command import UserCommand, host_of
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.restart_targets import Component, RestartTargets, Role


class RestartCommand(UserCommand):
    def component(self, role: Role) -> Component:
        return Component(role, f"(through {self.words[0]})")

    def restart_targets(self) -> RestartTargets:
        """Return what it can restart.

        Only a command with `{component}` can restart a hostengine.
        """
        both = any("{component}" in word for word in self.words)
        roles = (Role.HOSTENGINE, Role.EXPORTER) if both else (Role.EXPORTER,)
        return RestartTargets(tuple(map(self.component, roles)), frozenset(roles))

    async def restart(self, node: Node, role: Role) -> None:
        """Raises PlatformError."""
        await self.run({"node": node.name, "host": host_of(node), "component": role})
