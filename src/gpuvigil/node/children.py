"""Runs programs that may block in the driver, where even SIGKILL does not end them."""

import os
import selectors
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

LONGEST_DEADLINE = 86400.0
"""Python refuses to wait for much longer in one call."""

Process = subprocess.Popen[bytes]
_TIME_TO_END, _TIME_TO_DIE = 1.0, 0.5


def start(words: Sequence[str], variables: Mapping[str, str] = {}) -> Process:
    return subprocess.Popen(
        words,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def outputs(processes: Sequence[Process], seconds: float) -> Iterator[tuple[Process, bytes]]:
    """Yield the output as it comes, until all of it has ended or the time has passed."""
    give_up = time.monotonic() + min(seconds, LONGEST_DEADLINE)
    with selectors.DefaultSelector() as selector:
        for process in processes:
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ, process)
        while selector.get_map() and (left := give_up - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if more := os.read(key.fd, 1 << 16):
                    yield key.data, more
                    continue
                selector.unregister(key.fd)
                # A process that is blocked in the driver closes its output, but does not exit.
                with suppress(subprocess.TimeoutExpired):
                    key.data.wait(_TIME_TO_END)


def end(process: Process, kill: Callable[[Process], None] = Process.kill) -> None:
    assert process.stdout
    process.stdout.close()
    kill(process)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TIME_TO_DIE)
