"""An event loop with a virtual clock, which jumps ahead whenever all tasks wait."""

import asyncio
import functools
import selectors


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and for no timer"
        self.now += timeout
        return super().select(0)


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def on_virtual_clock(coroutine):
    """Run a coroutine. Return its result, and how many virtual seconds it took."""
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(coroutine), runner.get_loop().time()


def virtual(test):
    """Run an async test on the virtual clock."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        on_virtual_clock(test(*args, **kwargs))

    return run
