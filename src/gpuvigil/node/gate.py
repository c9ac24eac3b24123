"""The gate: waits until the NVIDIA driver and NVML work on this node."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuvigil.config.gate import GateConfig
from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.core.model.driver_probe import DriverProbeResult
from gpuvigil.core.text import counted, span

PAUSE = 1.0
_SHORTEST_TRY = 3.0
"""The last try gets at least this long. Otherwise a short deadline would look like a hang."""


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
    """Call `attempt` with a deadline until the driver works. `say` gets each new reason to wait."""
    failing_since = clock()
    end, said, saw_no_module = failing_since + config.timeout, None, False
    while True:
        result = attempt(min(config.deadline, max(end - clock(), _SHORTEST_TRY)))
        if result.gpus >= config.expect_gpus:
            return Outcome(True, f"ready: {result.detail}")
        now, reason = clock(), _shortfall(result, config.expect_gpus)
        saw_no_module |= result.state is DriverState.ABSENT
        if result.state in (DriverState.ABSENT, DriverState.HUNG):
            failing_since = now

        # A container gets an injected library only when it is created.
        if result.state is DriverState.NO_LIBRARY and not config.host.driver_root:
            # Each new container restarts the timeout. So with --give-way, ask for a new container
            # only if this one was created before the module was loaded.
            if config.give_way and not saw_no_module:
                return Outcome(True, f"starting anyway, since waiting cannot help: {reason}")
            return Outcome(False, f"{reason}. The module is loaded, so this needs a new container")
        if now >= end:
            how = "starting anyway" if config.give_way else "not ready"
            return Outcome(config.give_way, f"{how} after {span(config.timeout)}: {reason}")
        if now - failing_since >= config.renew_after:
            return Outcome(False, f"{reason}. A new container may get a newer library and devices")
        if reason != said:
            said = reason
            say(f"waiting: {reason}")
        sleep(min(PAUSE, end - now))


def _shortfall(result: DriverProbeResult, wanted: int) -> str:
    if result.gpus:
        return f"{result.detail}; {counted(wanted, 'GPU')} must answer"
    return result.detail
