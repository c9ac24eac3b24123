"""The JSON patch and the warnings that the webhook answers with."""

from typing import Any

from msgspec import Struct

Operation = dict[str, Any]
"""One step of a JSON patch."""


class Changes(Struct, frozen=True):
    patch: tuple[Operation, ...] = ()
    warnings: tuple[str, ...] = ()

    def __add__(self, other: "Changes") -> "Changes":
        return Changes(self.patch + other.patch, self.warnings + other.warnings)


def put(path: str, value: object) -> Changes:
    return Changes(({"op": "add", "path": path, "value": value},))


def append(path: str, value: object, is_first: bool) -> Changes:
    """Append to a list. An empty list is absent from the object, so the first item creates it."""
    return put(path, [value]) if is_first else put(f"{path}/-", value)


def warn(text: str) -> Changes:
    return Changes(warnings=(text,))
