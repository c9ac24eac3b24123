"""The `gpuvigil/mark` annotation, which shows that a taint or cordon is ours. A stored format."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from gpuvigil.core.model.agent_report import Fault
from gpuvigil.formats.kubernetes.meta import MARK

VERSION = 1
MANAGER = "gpuvigil"


class OwnerAnnotation(Struct, frozen=True):
    version: int
    name: str
    """The name of the annotated object, so that a person's copy of it is not taken for ours."""
    node: str
    machine: str
    faults: tuple[Fault, ...]
    """Empty for an informational taint."""


def annotation(name: str, node: str, machine: str, faults: Sequence[Fault]) -> dict[str, str]:
    return {
        MARK: msgspec.json.encode(
            OwnerAnnotation(VERSION, name, node, machine, tuple(faults))
        ).decode()
    }


def read_mark(text: str, name: str) -> OwnerAnnotation | None:
    """Parse the annotation. One that is unreadable, or from a later release, is not ours."""
    try:
        mark = msgspec.json.decode(text, type=OwnerAnnotation) if text else None
    except (msgspec.DecodeError, RecursionError):
        return None
    return mark if mark and (mark.version, mark.name) == (VERSION, name) else None
