"""One look at this node's GPUs, with the agent's own parts, for a process that does not stay."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuvigil.core.model.agent_report import SCHEMA, AgentReport, Driver, DriverState, Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.text import span
from gpuvigil.node.agent.checkpoint import Notebook
from gpuvigil.node.agent.metrics import field_selection
from gpuvigil.node.agent.metrics.derived import Counts
from gpuvigil.node.agent.sampler import Plan
from gpuvigil.node.agent.service import Faults, Station
from gpuvigil.node.driver import boot_id
from gpuvigil.node.state import StateFolder

_POLL = 0.05
# A GPU's first answer may take three of these. That leaves time for the others if one hangs.
_SHARES = 8
# An agent may run here too. We share its pause and its lock on NVML, but not its place in the log.
_NOTEBOOK = "healthcheck-gpus.json"


class Straggler(Struct, frozen=True):
    """A worker that SIGKILL has not ended."""

    pid: int
    start: str
    """In ticks since boot: it tells the worker from a later process with its pid."""
    killed_at: float

    @property
    def is_there(self) -> bool:
        return start_of(self.pid) == self.start


def brief_plan(deadline: float, host_root: Path, driver_root: Path | None) -> Plan:
    sources = field_selection.select(()).sources
    return Plan(
        sources, deadline, deadline / _SHARES, host_root, driver_root, events=False, briefly=True
    )


async def look(
    node: str, plan: Plan, faults: Faults, folder: Path, clock: Callable[[], float]
) -> tuple[AgentReport, Straggler | None]:
    """It ends after one round of all GPUs, and at the latest after the plan's interval."""
    counts = Counts(faults.policy, plan.interval, plan.interval)
    station = Station(
        node, plan, faults, counts, Notebook(StateFolder(folder), _NOTEBOOK), counts_gpus=True
    )
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(station.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(plan.interval):
                await _settled(station)
        report = station.report
        running.cancel()
    pids = (leaver.worker.process.pid for leaver in station.crew.stuck)
    stragglers = (Straggler(pid, start, clock()) for pid in pids if (start := start_of(pid)))
    return report, next(stragglers, None)


def report_on(
    straggler: Straggler, node: str, host_root: Path, hung_after: float, now: float
) -> AgentReport:
    """In place of a look, which would only add one more worker that nothing can end."""
    boot, age = boot_id(host_root), now - straggler.killed_at
    detail = f"a worker is still blocked in the driver {span(age)} after SIGKILL"
    fault = Fault(f"stuck-{straggler.start}", Code.DRIVER_HUNG, detail, now, boot=boot)
    faults = (fault,) if age > hung_after else ()
    driver = Driver(DriverState.HUNG, detail)
    return AgentReport(SCHEMA, node, "", 0, now, boot, 0, 0, None, driver, (), faults)


def start_of(pid: int) -> str | None:
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        return None if state == "Z" else fields[18]
    return None


async def _settled(station: Station) -> None:
    def is_asking() -> bool:
        state = station.report.driver.state
        return not station.board.samples and state in (DriverState.STARTING, DriverState.HUNG)

    await _while(is_asking)
    await _while(lambda: not station.is_settled)


async def _while(condition: Callable[[], bool]) -> None:
    await asyncio.sleep(_POLL)
    while condition():  # noqa: ASYNC110 (the end of a round is no news)
        await asyncio.sleep(_POLL)
