"""Builds typed settings from a command's flags.

A field takes the flag that has its name, or the name in its `field(name=...)`. A field that is a
Struct is a section, and is built the same way. A section's `flag_prefix` comes before its names.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from msgspec import NODEFAULT, Struct
from msgspec.structs import FieldInfo, fields

Settings = TypeVar("Settings", bound=Struct)


def load(kind: type[Settings], flags: Mapping[str, object]) -> Settings:
    """Return the settings. A flag that is missing or None leaves the field's default."""
    values: dict[str, Any] = {}
    for flag, field in _flags(kind):
        if isinstance(field.default, Struct):
            values[field.name] = load(type(field.default), flags)
        elif flags.get(flag) is not None:
            values[field.name] = flags[flag]
    return kind(**values)


def defaults(kind: type[Struct]) -> dict[str, object]:
    """Return the default of each flag that the settings take. It is None for a required one."""
    found: dict[str, object] = {}
    for flag, field in _flags(kind):
        if isinstance(field.default, Struct):
            found |= defaults(type(field.default))
        else:
            found[flag] = None if field.default is NODEFAULT else field.default
    return found


def _flags(kind: type[Struct]) -> Iterator[tuple[str, FieldInfo]]:
    prefix = getattr(kind, "flag_prefix", "")
    return (((prefix + it.encode_name).rstrip("_"), it) for it in fields(kind))
