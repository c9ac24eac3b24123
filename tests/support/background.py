"""Runs asynchronous servers for a test that is not."""

import asyncio
import threading
from contextlib import AsyncExitStack


class Background:
    def __enter__(self):
        self._loop, self._servers = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.run(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, server):
        return self.run(self._servers.enter_async_context(server))

    def run(self, coroutine, timeout=60):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout)

    async def _shut_down(self):
        await self._servers.aclose()
        await self._cancel_other_tasks()
        await self._loop.shutdown_default_executor()

    async def _cancel_other_tasks(self):
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)
