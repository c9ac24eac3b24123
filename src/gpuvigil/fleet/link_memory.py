"""Keeps what the pages have shown of each node's links across restarts of the watch.

An agent stores this for its own node.
"""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Store
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.storage.links_json import LINKS, NodeLinks, load_links, machine_sum, packed_links

log = logging.getLogger(__name__)

_SWEEPS_PER_WRITE = 4


class LinkMemory:
    def __init__(self, nodes: FleetNodes, store: Store) -> None:
        self._nodes, self._store = nodes, store
        self._stored: dict[str, NodeLinks] | None = None
        self._written = 0
        self._trouble = ""

    async def run(self, interval: float, is_ours: Callable[[], bool]) -> None:
        """`is_ours` says whether this replica is the one that writes."""
        while True:
            await asyncio.sleep(_SWEEPS_PER_WRITE * interval)
            await self.sync(is_ours())

    async def sync(self, may_write: bool) -> None:
        """Give each new node its stored links. An unreadable document is not overwritten."""
        try:
            if self._stored is None:
                self._stored = await load_links(self._store)
                self._written = hash(msgspec.json.encode(self._stored))
            current = self._merged(self._stored)
            if may_write and (content := hash(msgspec.json.encode(current))) != self._written:
                await self._store.write_document(LINKS, packed_links(current))
                self._written = content
            self._stored, self._trouble = current, ""
        except PlatformError as error:
            if str(error) != self._trouble:
                log.warning("a lost link may be missed, and its mark may stay: %s", error)
            self._trouble = str(error)

    def _merged(self, stored: dict[str, NodeLinks]) -> dict[str, NodeLinks]:
        nodes = self._nodes
        current = {} if nodes.has_every_node else dict(stored)
        for name, state in nodes.states.items():
            checks, before = state.checks, stored.get(name)
            machine, released = machine_sum(state.node.machine), nodes.ledger.released.get(name, 0)
            is_same = before and before.machine == machine and released in (0, before.released)
            if before and is_same and not checks.has_recalled:
                checks.recall(before.baseline)
            checks.has_recalled = True
            current.pop(name, None)
            if checks.page.baseline.best:
                current[name] = NodeLinks(machine, released, checks.page.baseline)
        return dict(sorted(current.items()))
