"""Splits a pass over all nodes, so that it does not stall the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

AT_A_TIME = 1000


async def in_turns(items: Iterable[Item]) -> AsyncIterator[Sequence[Item]]:
    """Yield the items as they are now, in batches. Other tasks run between the batches."""
    items = list(items)
    for start in range(0, len(items), AT_A_TIME):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + AT_A_TIME]
