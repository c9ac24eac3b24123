"""Lets the nodes of a large fleet share equal values, which saves much memory."""

from collections.abc import Hashable
from functools import lru_cache
from typing import TypeVar, cast

Value = TypeVar("Value", bound=Hashable)


def shared(value: Value) -> Value:
    """Return a recent object that equals this one. Nobody may change it."""
    return cast("Value", _first(value))


@lru_cache(maxsize=1024, typed=True)
def _first(value: Hashable) -> Hashable:
    return value
