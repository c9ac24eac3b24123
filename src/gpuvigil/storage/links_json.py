"""Stores the best state of the links that exporters' pages have shown. A stored format."""

import gzip
from zlib import crc32

import msgspec
from msgspec import Struct

from gpuvigil.core.checks.past import Baseline
from gpuvigil.core.interfaces import Store
from gpuvigil.storage.documents import load_document

VERSION = 1
LINKS = "links.json.gz"


class NodeLinks(Struct, frozen=True, array_like=True):
    machine: int
    """A checksum of the machine's ID, which is shorter."""
    released: float
    """The time of the node's last `release` when this was stored."""
    baseline: Baseline


class _Links(Struct):
    version: int
    nodes: dict[str, NodeLinks]


def machine_sum(machine: str) -> int:
    return crc32(machine.encode())


async def load_links(store: Store) -> dict[str, NodeLinks]:
    """Raises PlatformError."""
    stored = await load_document(store, LINKS, _Links, VERSION)
    return stored.nodes if stored else {}


def packed_links(nodes: dict[str, NodeLinks]) -> bytes:
    return gzip.compress(msgspec.json.encode(_Links(VERSION, nodes)), 3, mtime=0)
