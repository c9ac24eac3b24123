"""Runs Python's garbage collector on a timer, so that it seldom stalls a large watch.

A sweep replaces many small values and leaves few cycles. A collection stops the process for as
long as it takes to visit each object.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

_NODES_PER_COLLECTION = 3000
_MOST_SWEEPS = 4
_MOST_NEW_OBJECTS = 10_000
_SWEEPS_TO_SETTLE, _SWEEPS_PER_FULL_COLLECTION = 8, 40
_GROWTH = 1.05
_ALWAYS, _NEVER = -1, 2**31 - 1


async def collect_garbage(interval: float, count_nodes: Callable[[], int]) -> None:
    # Both young generations are collected together, so that a new object is visited only once.
    gc.set_threshold(_MOST_NEW_OBJECTS, _ALWAYS, _NEVER)
    while not count_nodes():  # noqa: ASYNC110 (once, at the start)
        await asyncio.sleep(min(interval, 1))
    await _collect_young(interval, count_nodes, _SWEEPS_TO_SETTLE)
    blocks = sys.getallocatedblocks()
    while True:
        await _collect_young(interval, count_nodes, _SWEEPS_PER_FULL_COLLECTION)
        # With 20,000 nodes, a full collection takes more than a second.
        if sys.getallocatedblocks() > _GROWTH * blocks:
            gc.collect()
            blocks = sys.getallocatedblocks()


async def _collect_young(interval: float, count_nodes: Callable[[], int], sweeps: float) -> None:
    while sweeps > 0:
        share = min(_NODES_PER_COLLECTION / (count_nodes() or 1), _MOST_SWEEPS)
        await asyncio.sleep(interval * share)
        gc.collect(1)
        sweeps -= share
