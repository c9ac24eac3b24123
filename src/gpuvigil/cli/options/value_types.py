"""Parsers for the values of options."""

import re
from pathlib import Path
from typing import Any

import click

from gpuvigil.core.errors import InputError
from gpuvigil.core.text import span
from gpuvigil.formats.duration import parse_duration
from gpuvigil.formats.quantity import parse_quantity

OUTPUT = click.Path(dir_okay=False, writable=True, readable=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
PORT = click.IntRange(1, 65535)
PERCENT = click.FloatRange(0, 100, min_open=True)


class Duration(click.ParamType[float]):
    name = "duration"

    def __init__(self, allow_zero: bool = False) -> None:
        self._allow_zero = allow_zero

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = value if isinstance(value, float) else parse_duration(value)
        except InputError as error:
            self.fail(str(error), param, ctx)
        if not seconds and not self._allow_zero:
            self.fail("the duration must be more than zero", param, ctx)
        return seconds

    def spell(self, seconds: float) -> str:
        return span(seconds)


class Size(click.ParamType[float]):
    name = "size"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        size = parse_quantity(str(value))
        if not size or size < 1 << 20:
            self.fail(f"{value!r} is not a size: write it as 512Mi or 2G", param, ctx)
        return size


class Address(click.ParamType[tuple[str | None, int]]):
    """Where to listen. No host means every address."""

    name = "host:port"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str | None, int]:
        match = re.fullmatch(r"\[?([\w.:%-]*?)\]?:([0-9]{1,5})", value)
        if not match or int(match[2]) > 65535:
            self.fail(f"{value!r} is not HOST:PORT or :PORT", param, ctx)
        return match[1] or None, int(match[2])

    def spell(self, address: tuple[str | None, int]) -> str:
        return f"{address[0] or ''}:{address[1]}"
