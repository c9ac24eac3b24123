"""Simulates a process in state D, which no test can create.

Only its tracer can reap a traced process. So for its parent, it survives SIGKILL.
"""

import ctypes
import os
import signal
from contextlib import contextmanager, suppress

_PTRACE_SEIZE, _WAIT_FOR_ANY_KIND = 0x4206, 0x40000000


@contextmanager
def unkillable(*pids):
    """Yield a function that makes more processes unkillable."""
    libc, held = ctypes.CDLL(None, use_errno=True), []

    def hold(*more):
        for pid in set(more) - set(held):
            if libc.ptrace(_PTRACE_SEIZE, pid, None, None) == 0:
                held.append(pid)

    hold(*pids)
    assert held, f"cannot trace our own grandchild: {os.strerror(ctypes.get_errno())}"
    try:
        yield hold
    finally:
        for pid in held:
            # If it is our own child, its Popen may have reaped it.
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, _WAIT_FOR_ANY_KIND)
