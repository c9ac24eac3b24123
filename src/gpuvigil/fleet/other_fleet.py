"""Notices that the ledger belongs to a running watch of other nodes. Its status shows that."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import LeaderElection, Store
from gpuvigil.core.model.status import HEARTBEAT, WatchStatus
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.storage.history_json import load_head
from gpuvigil.storage.status_json import load_status

_LONGEST_PAUSE = 5.0
_NODES_PER_SECOND = 200


class OtherFleetError(Exception):
    """This watch needs a ledger of its own."""


@dataclass(frozen=True)
class FleetGuard:
    """Methods raise OtherFleetError.

    A status that is not written again may be our own, from before the list of nodes was changed.
    """

    nodes: FleetNodes
    store: Store
    clock: Callable[[], float]
    acts: bool

    async def check(self) -> None:
        """Call it before the ledger is used."""
        if not (first := await self._status()) or first.is_stale(self.clock()):
            return
        own = await self.nodes.listed_names()
        if not _is_of_others(first, own) or await self._has_stopped():
            return
        if not self.acts:
            raise OtherFleetError
        # The other watch may have been killed. Then its marks and budgets are ours now.
        end = min(first.time, self.clock()) + HEARTBEAT + 2 * _LONGEST_PAUSE
        while self.clock() < end:
            await asyncio.sleep(1)
            _refuse(await self._status(), own, first.time)

    async def run(self, leader: LeaderElection, interval: float) -> None:
        """For two watches that have started at the same time."""
        states = self.nodes.states
        own, since = set(states), self.clock()
        while not leader.held:
            status = await self._status()
            _refuse(status, own, since)
            # It is a replica of the leader. That holds also if all nodes are replaced later.
            if self.acts and status and status.time > since and not status.names.isdisjoint(own):
                return
            await asyncio.sleep(max(min(interval, _LONGEST_PAUSE), len(own) / _NODES_PER_SECOND))
            since = self.clock() if own.isdisjoint(states) else since
            own = set(states)

    async def _has_stopped(self) -> bool:
        """A watch that stops says so in its history."""
        with suppress(PlatformError):
            head = await load_head(self.store)
            return head is not None and not head.is_written(self.clock())
        return False

    async def _status(self) -> WatchStatus | None:
        with suppress(PlatformError):
            status = await load_status(self.store)
            # A watch that acts does not make room for one that only reads.
            return status if status and (status.acts or not self.acts) else None
        return None


def _is_of_others(status: WatchStatus, own: Collection[str]) -> bool:
    return bool(own and (names := status.names) and names.isdisjoint(own))


def _refuse(status: WatchStatus | None, own: Collection[str], since: float) -> None:
    if status and status.time > since and _is_of_others(status, own):
        raise OtherFleetError
