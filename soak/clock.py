"""Measures the time that the watch takes, without the time of restarts."""

import asyncio
import time
from contextlib import contextmanager


class Clock:
    """It stands still while the watch or the API server is restarting."""

    def __init__(self):
        self.watch_started = 0.0
        self._lost = time.monotonic()
        self._stopped_at = None

    def now(self):
        return (self._stopped_at or time.monotonic()) - self._lost

    @contextmanager
    def stopped(self):
        self._stopped_at = time.monotonic()
        yield
        self._lost += time.monotonic() - self._stopped_at
        self._stopped_at = None

    async def until(self, condition, seconds, anew=False):
        """Return whether it became true in time.

        With `anew`, each new watch gets the whole time.
        """
        began = self.now()
        while not condition():
            if self.now() - max(began, self.watch_started if anew else 0) > seconds:
                return False
            await asyncio.sleep(0.05)
        return True

    async def sleep(self, seconds):
        await self.until(lambda: False, seconds)
