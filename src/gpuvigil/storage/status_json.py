"""Converts a watch's status to and from compressed JSON that fits in a ConfigMap."""

import gzip
from collections import defaultdict

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Store
from gpuvigil.core.model.status import VERSION, WatchStatus
from gpuvigil.formats.text import UnreadableError, unpack
from gpuvigil.storage.ledger_json import MAX_BYTES

STATUS = "status.json.gz"
_MOST_NODES = 2000


class _Versioned(Struct):
    version: int


async def load_status(store: Store) -> WatchStatus | None:
    """Return None if no watch has written a status. Raises PlatformError."""
    if (data := await store.read_document(STATUS)) is None:
        return None
    try:
        text = unpack(data)
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise UnreadableError(f"it has version {version}, and this release reads {VERSION}")
        return msgspec.json.decode(text, type=WatchStatus)
    except (UnreadableError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PlatformError(f"cannot read {STATUS}: {error}") from None


def packed_status(status: WatchStatus) -> bytes:
    """Encode the status. If it is too large, the last nodes keep only their name and state."""
    most = _MOST_NODES
    while True:
        others = defaultdict(list, {state: list(it) for state, it in status.others.items()})
        for node in status.nodes[most:]:
            others[node.state].append(node.name)
        shortened = replace(status, nodes=status.nodes[:most], others=others)
        data = gzip.compress(msgspec.json.encode(shortened), 3)
        if len(data) <= MAX_BYTES or not most:
            return data
        most //= 2
