"""Waits for another process."""

import time


def eventually(condition, seconds=60):
    """Poll until the condition is true.

    Other processes run in real time, so no clock is passed in.
    """
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds}s"
        # Polling takes CPU from what is waited for.
        time.sleep(min(0.1 + waited / 20, 0.5))
    return result
