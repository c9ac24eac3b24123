"""Runs a command that the user gave as an option, with placeholders and without a shell."""

import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from gpuvigil.clients.command import run_program
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import Node


@dataclass(frozen=True)
class UserCommand:
    words: tuple[str, ...]
    timeout: float

    @classmethod
    def parse(cls, option: str, text: str, timeout: float) -> Self:
        try:
            words = tuple(shlex.split(text))
        except ValueError as error:
            raise InputError(f"{option}: {str(error).lower()}") from None
        if not words or not shutil.which(words[0]):
            raise InputError(f"{option}: {text!r} names no program that can be run")
        return cls(words, timeout)

    async def run(self, values: Mapping[str, str]) -> None:
        """A value never becomes more than one argument. Raises PlatformError."""
        words = [re.sub(r"\{(\w+)\}", lambda it: values.get(it[1], it[0]), it) for it in self.words]
        variables = {f"GPUVIGIL_{name.upper()}": value for name, value in values.items()}
        await run_program(words, self.timeout, variables)


def host_of(node: Node) -> str:
    return urlsplit(node.url or "").hostname or node.name
