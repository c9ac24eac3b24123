"""A node's labels, and the selectors that match them."""

import sys
from collections.abc import Iterable, Mapping

from msgspec import Struct

Labels = tuple[str, ...]
"""Each is "key=value". Nodes share these strings, which saves much memory in a large fleet."""


def packed(labels: Mapping[str, str]) -> Labels:
    return tuple(sys.intern(f"{key}={value}") for key, value in labels.items())


class Requirement(Struct, frozen=True):
    """One term of a label selector. With no `values`, the label only has to exist."""

    key: str
    values: tuple[str, ...] = ()
    is_negated: bool = False

    def holds_for(self, labels: Labels) -> bool:
        if self.values:
            is_there = any(f"{self.key}={value}" in labels for value in self.values)
        else:
            is_there = any(label.startswith(f"{self.key}=") for label in labels)
        return is_there != self.is_negated


def selects(selector: Iterable[Requirement], labels: Labels) -> bool:
    return all(requirement.holds_for(labels) for requirement in selector)
