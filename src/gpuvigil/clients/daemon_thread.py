"""Runs a call that may block for long, without delaying the end of the process."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def in_daemon_thread(call: Callable[[], _Result]) -> asyncio.Future[_Result]:
    """Like asyncio.to_thread, whose threads are waited for at exit."""
    result = Future[_Result]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
