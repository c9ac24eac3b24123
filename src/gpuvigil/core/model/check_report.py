"""The results of a node's hardware checks. They are part of the agent's public report.

Names are strings and not enums, so that an older watch can show a newer agent's checks.
"""

from enum import StrEnum
from typing import Annotated
from zlib import crc32

from msgspec import Meta, Struct

Text = Annotated[str, Meta(max_length=300)]
_Short = Meta(max_length=1024)


class Severity(StrEnum):
    OFF = "off"
    NOTE = "note"
    DEGRADED = "degraded"
    FAILED = "failed"


class PartName(Struct, frozen=True, omit_defaults=True):
    """A GPU, a network port or an NVSwitch. With no values, the whole node."""

    label: Text = ""
    """A GPU's index, or a name such as "mlx5_0 port 1"."""
    slot: Text = ""
    """Its place in the node, which stays when the part is replaced: usually a PCI address."""
    gpu: Text = ""
    """A GPU's UUID."""

    @property
    def key(self) -> str:
        return self.gpu or self.slot


class CheckResult(Struct, frozen=True, omit_defaults=True):
    """Something that a check finds wrong with one part."""

    check: Text
    severity: Text
    """The check's default, or "note". The watch applies the policy."""
    part: PartName
    evidence: Text
    state: Text = ""
    """Such as the link's width. A `release` accepts only this state."""
    by_siblings: bool = False
    """Only its siblings show it, so like nodes that are built the same way overrule it."""
    has_fault: bool = False
    """The report's `faults` has it too."""
    by_like_nodes: bool = False
    """Only the receiver of a report sets it."""

    @property
    def id(self) -> str:
        key = like_key(self.part) if self.by_like_nodes else self.part.key
        return f"{subject_id(self.check, key)}-{crc32(self.state.encode()):08x}"


class Trait(Struct, frozen=True, omit_defaults=True):
    """A value that should be the same on like nodes."""

    value: int | Text
    part: PartName = PartName()
    is_highest: bool = False
    """The part is not built for more."""

    def is_below(self, usual: int | str | None) -> bool:
        value = self.value
        is_lower = isinstance(value, int) and isinstance(usual, int) and value < usual
        return is_lower and not self.is_highest


Traits = Annotated[dict[Text, Trait], _Short]


class CheckReport(Struct, frozen=True):
    results: Annotated[tuple[CheckResult, ...], Meta(max_length=4096)] = ()
    passed: Annotated[dict[Text, Annotated[tuple[Text, ...], _Short]], _Short] = {}
    """For each check, the parts that pass it now: a GPU's UUID, or else the slot."""
    judged: Annotated[tuple[Text, ...], _Short] = ()
    """The checks that have a verdict for every part to which they apply."""
    kind: Text = ""
    """The number and model of the GPUs. Like nodes have the same kind."""
    traits: Annotated[dict[Text, Traits], _Short] = {}
    """By check."""


def subject_id(check: str, key: str) -> str:
    """Return how the ids of this check's results for this part start."""
    return f"check-{crc32(f'{check}/{key}'.encode()):08x}"


def like_key(part: PartName) -> str:
    """Return a part's key in a comparison with like nodes. A missing port has only a label."""
    return f"like/{part.label}"


def result_id_of(fault_id: str) -> str:
    """Return the id of the result that caused a `check-failed` fault."""
    return fault_id.rpartition("-")[0]
