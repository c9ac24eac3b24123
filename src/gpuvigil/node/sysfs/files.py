"""Reads sysfs files. One that is missing or cannot be read gives no value, and no error."""

import re
from contextlib import suppress
from pathlib import Path

_NUMBER = re.compile(r"[0-9]{1,20}(?:\.[0-9]+)?")


def text_of(file: Path) -> str:
    with suppress(OSError, UnicodeError):
        return file.read_text().strip()
    return ""


def number_in(text: str) -> float | None:
    """Return the number with which a text such as "4: ACTIVE" starts."""
    return float(found[0]) if (found := _NUMBER.match(text)) else None


def known(values: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}


def children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []
