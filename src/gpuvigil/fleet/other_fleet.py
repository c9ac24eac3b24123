"""Notices that the ledger belongs to a running watch of other nodes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import LeaderElection, Store
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.storage.status_json import load_status

_LONGEST_PAUSE = 5.0
_NODES_PER_SECOND = 200


class OtherFleetError(Exception):
    """This watch needs a ledger of its own."""


async def refuse_other_fleet(
    nodes: FleetNodes,
    store: Store,
    leader: LeaderElection,
    clock: Callable[[], float],
    interval: float,
) -> None:
    """Raise OtherFleetError if a running watch with none of our nodes writes the status."""
    own, since = set(nodes.states), clock()
    while True:
        await asyncio.sleep(max(min(interval, _LONGEST_PAUSE), len(own) / _NODES_PER_SECOND))
        since = clock() if own.isdisjoint(nodes.states) else since
        own = set(nodes.states)
        if leader.held or not own:
            continue
        with suppress(PlatformError):
            status = await load_status(store)
            # An older status may be our own, from before the list of nodes was changed.
            names = status.names if status and status.time > since else None
            if names and names.isdisjoint(own):
                raise OtherFleetError
