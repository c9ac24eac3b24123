"""A click command whose options fill in typed settings."""

import math
from typing import Any

import click
from msgspec import Struct

from gpuvigil.config.load import defaults, load
from gpuvigil.formats.text import printable


class Command(click.Command):
    """Takes the options' defaults from `settings`, and passes one as `config` to its function.

    The function gets each option that the settings do not have as an argument of its own.
    """

    def __init__(self, name: str, settings: type[Struct], **kwargs: Any) -> None:
        super().__init__(name, context_settings={"show_default": True}, **kwargs)
        self._settings, self._defaults = settings, defaults(settings)
        for option in self.params:
            default = self._defaults.get(option.name or "")
            if default and default != math.inf:
                option.default = getattr(option.type, "spell", str)(default)

    def invoke(self, ctx: click.Context) -> Any:
        flags = {name: ctx.params.pop(name) for name in ctx.params.keys() & self._defaults.keys()}
        ctx.params["config"] = load(self._settings, {"command": self.name, **flags})
        return super().invoke(ctx)


def say(text: str) -> None:
    click.echo(printable(text))


def warn(text: str) -> None:
    click.echo(printable(text), err=True)
