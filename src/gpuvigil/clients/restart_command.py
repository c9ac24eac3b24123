"""Runs the user's `--restart-command`."""

import re
import shlex
import shutil
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from gpuvigil.clients.command import run_program
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import Exporter, Node
from gpuvigil.core.model.restart_targets import Component, RestartTargets, Role


@dataclass(frozen=True)
class RestartCommand:
    words: tuple[str, ...]
    timeout: float

    @classmethod
    def parse(cls, text: str, timeout: float) -> Self:
        try:
            words = tuple(shlex.split(text))
        except ValueError as error:
            raise InputError(f"--restart-command: {str(error).lower()}") from None
        if not words or not shutil.which(words[0]):
            raise InputError(f"--restart-command: {text!r} names no program that can be run")
        return cls(words, timeout)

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
        """Run the command. A value never becomes more than one argument. Raises PlatformError."""
        url = node.source.url if isinstance(node.source, Exporter) else ""
        values = {"node": node.name, "host": urlsplit(url).hostname or node.name, "component": role}
        words = [
            re.sub(r"\{(node|host|component)\}", lambda it: values[it[1]], word)
            for word in self.words
        ]
        variables = {f"GPUVIGIL_{name.upper()}": value for name, value in values.items()}
        await run_program(words, self.timeout, variables)
