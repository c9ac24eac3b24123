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
_SWEEPS_PER_FULL_COLLECTION = 40
_GROWTH = 1.05
_NEVER = 2**31 - 1


async def collect_garbage(interval: float, count_nodes: Callable[[], int]) -> None:
    gc.set_threshold(50_000, 0, _NEVER)
    sweeps, blocks = 0.0, 0
    while True:
        share = min(_NODES_PER_COLLECTION / (count_nodes() or 1), _MOST_SWEEPS)
        await asyncio.sleep(interval * share if count_nodes() else min(interval, 1))
        gc.collect(1)
        if (sweeps := sweeps + share) >= _SWEEPS_PER_FULL_COLLECTION:
            sweeps = 0
            if sys.getallocatedblocks() > _GROWTH * blocks:
                gc.collect()
                blocks = sys.getallocatedblocks()
