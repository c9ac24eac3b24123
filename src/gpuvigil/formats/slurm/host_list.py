"""Expands and folds Slurm's host lists, such as `gpu[01-04,07],login1`."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
from ClusterShell.RangeSet import RangeSet, RangeSetException

from gpuvigil.core.errors import InputError
from gpuvigil.core.text import clipped, listed

_MOST_NAMES = 20_000
_HOSTS = r"\w(?:[\w.-]|\[[0-9,-]+\])*+"
_HOST_LIST = re.compile(rf"{_HOSTS}(?:,{_HOSTS})*+", re.ASCII)
# RangeSet knows negative numbers, and Slurm does not.
_NEGATIVE = re.compile(r"(?:[\[,]|-[0-9]*+)-[0-9,-]*+\]")
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)


def expanded(text: str) -> list[str]:
    """Expand a host list. Any other text is returned as one name. Raises InputError."""
    if _PLAIN_NAME.fullmatch(text) or not _HOST_LIST.fullmatch(text):
        return [text]
    if _NEGATIVE.search(text):
        raise InputError(f"{clipped(text)} is not a host list: a range has a stray dash")
    patterns = re.findall(_HOSTS, text)
    # Check the size first, because RangeSet expands a range before it can be counted.
    if sum(map(_size, patterns)) > _MOST_NAMES:
        raise InputError(f"{clipped(text)} is past the limit of {_MOST_NAMES:,} nodes")
    try:
        return list(dict.fromkeys(name for hosts in patterns for name in _names(hosts)))
    except (RangeSetException, ValueError) as error:
        raise InputError(f"{clipped(text)} is not a host list: {error}") from None


def folded(names: Iterable[str]) -> str:
    names = list(names)
    # Turn NodeSet's @groups off, because they run commands.
    if all(map(_PLAIN_NAME.fullmatch, names)):
        with suppress(NodeSetException):
            return clipped(str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP)), 200)
    return listed(names)


def _names(hosts: str) -> Iterator[str]:
    """Expand one pattern. NodeSet would read `gpu1[8-10]` as gpu18 to gpu110, not three nodes."""
    parts = enumerate(re.split(r"\[(.*?)\]", hosts))
    return map("".join, product(*(RangeSet(it).striter() if n % 2 else [it] for n, it in parts)))


def _size(hosts: str) -> float:
    def length(span: str) -> float:
        ends = [float(end) for end in span.split("-") if end] or [0]
        return max(ends) - min(ends) + 1 if max(ends) < 1e15 else math.inf

    ranges = re.findall(r"\[(.*?)\]", hosts)
    return math.prod(sum(map(length, each.split(","))) for each in ranges)
