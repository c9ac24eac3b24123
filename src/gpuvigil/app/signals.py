"""Runs work until Ctrl-C or SIGTERM."""

import asyncio
import signal
from collections.abc import Coroutine

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def until_interrupted(work: Coroutine[None, None, object]) -> bool:
    """Run until done, or until Ctrl-C or SIGTERM. Return True if it was done."""
    loop = asyncio.get_running_loop()
    task = asyncio.ensure_future(work)
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, task.cancel)
    try:
        await asyncio.wait([task])
    finally:
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
    error = None if task.cancelled() else task.exception()
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if error:
        raise error
    return not task.cancelled()
