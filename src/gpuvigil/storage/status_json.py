"""Converts a watch's status to and from compressed JSON that fits in a ConfigMap."""

import gzip
from collections import defaultdict

import msgspec
from msgspec.structs import replace

from gpuvigil.core.interfaces import Store
from gpuvigil.core.model.status import VERSION, WatchStatus
from gpuvigil.storage.documents import load_document
from gpuvigil.storage.ledger_json import MAX_BYTES

STATUS = "status.json.gz"
_MOST_NODES = 2000


async def load_status(store: Store) -> WatchStatus | None:
    """Return None if no watch has written a status. Raises PlatformError."""
    return await load_document(store, STATUS, WatchStatus, VERSION)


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
