"""Wait until the driver really works here."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.core.model.driver_probe import DriverProbeResult
from gpuvigil.core.text import counted, span

PAUSE = 1.0
_SHORTEST_TRY = 3.0
"""Even the last one gets this long, or it would report a hang that is only our own haste."""


@dataclass(frozen=True)
class GateConfig:
    gpus: int = 1
    timeout: float = math.inf
    deadline: float = 60.0
    """Of one try."""
    renew_after: float = math.inf
    """How long NVML may fail, with the module loaded, before a new container is called for."""
    gives_way: bool = False
    library_may_come: bool = False
    """True under a driver's root. A container gets an injected library only as it is created."""


@dataclass(frozen=True)
class Outcome:
    is_open: bool
    reason: str


def wait_for_driver(
    attempt: Callable[[float], DriverProbeResult],
    config: GateConfig,
    say: Callable[[str], None],
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> Outcome:
    """`attempt` takes its deadline. `say` hears what is waited for, once for each change."""
    failing_since = clock()
    end, said, saw_no_module = failing_since + config.timeout, None, False
    while True:
        tally = attempt(min(config.deadline, max(end - clock(), _SHORTEST_TRY)))
        if tally.gpus >= config.gpus:
            return Outcome(True, f"ready: {tally.detail}")
        now, reason = clock(), _shortfall(tally, config.gpus)
        saw_no_module |= tally.state is DriverState.ABSENT
        if tally.state in (DriverState.ABSENT, DriverState.HUNG):
            failing_since = now

        if tally.state is DriverState.NO_LIBRARY and not config.library_may_come:
            # Each new container starts the timeout afresh, so one that gives way asks for another
            # only if it was made before the module came.
            if config.gives_way and not saw_no_module:
                return Outcome(True, f"giving way, since waiting cannot help: {reason}")
            return Outcome(False, f"{reason}. The module is loaded, so this needs a new container")
        if now >= end:
            how = "giving way" if config.gives_way else "not ready"
            return Outcome(config.gives_way, f"{how} after {span(config.timeout)}: {reason}")
        if now - failing_since >= config.renew_after:
            return Outcome(False, f"{reason}. A new container may get a newer library and devices")
        if reason != said:
            said = reason
            say(f"waiting: {reason}")
        sleep(min(PAUSE, end - now))


def _shortfall(tally: DriverProbeResult, wanted: int) -> str:
    if tally.gpus:
        return f"{tally.detail}; {counted(wanted, 'GPU')} must answer"
    return tally.detail
