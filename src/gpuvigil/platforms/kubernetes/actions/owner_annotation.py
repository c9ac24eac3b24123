"""The annotation by which a rule or a cordon is known as ours. It is a stored format."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from gpuvigil.core.model.agent_report import Fault

VERSION = 1
MANAGER = "gpuvigil"


class OwnerAnnotation(Struct, frozen=True):
    version: int
    name: str
    """Of the object itself, so that a person's copy of it is not taken for ours."""
    node: str
    machine: str
    faults: tuple[Fault, ...]
    """None for a taint that only informs."""


def annotation(name: str, node: str, machine: str, faults: Sequence[Fault]) -> dict[str, str]:
    return {
        MARK: msgspec.json.encode(
            OwnerAnnotation(VERSION, name, node, machine, tuple(faults))
        ).decode()
    }


def read_mark(text: str, name: str) -> OwnerAnnotation | None:
    """What we cannot read, or what a later release wrote, is left alone like anyone else's."""
    try:
        mark = msgspec.json.decode(text, type=OwnerAnnotation) if text else None
    except (msgspec.DecodeError, RecursionError):
        return None
    return mark if mark and (mark.version, mark.name) == (VERSION, name) else None
