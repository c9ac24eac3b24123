"""Checks this node's GPUs once, with the agent's code. The Slurm health check uses it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuvigil.core.model.agent_report import SCHEMA, AgentReport, Driver, DriverState, Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.text import span
from gpuvigil.node.agent.checkpoint import CheckpointFile
from gpuvigil.node.agent.metrics import field_selection
from gpuvigil.node.agent.metrics.derived import DerivedFields
from gpuvigil.node.agent.sampler import SamplingConfig
from gpuvigil.node.agent.service import AgentService, FaultDetection
from gpuvigil.node.driver import boot_id
from gpuvigil.node.state import StateFolder

_POLL = 0.05
# A GPU's first answer may take 3 of these parts. That leaves time for the others if one hangs.
_SHARES = 8
# An agent may run here too. We share its pause and its NVML lock, but not its log position.
_CHECKPOINT = "healthcheck-gpus.json"


class StuckWorker(Struct, frozen=True):
    """A worker that SIGKILL has not ended."""

    pid: int
    start: str
    """Its start time in ticks since boot, to tell it from a later process with the same PID."""
    killed_at: float

    @property
    def is_there(self) -> bool:
        return start_of(self.pid) == self.start


def one_shot_sampling(deadline: float, host_root: Path, driver_root: Path | None) -> SamplingConfig:
    sources = field_selection.select(()).sources
    return SamplingConfig(
        sources, deadline, deadline / _SHARES, host_root, driver_root, events=False, briefly=True
    )


async def check_once(
    node: str,
    plan: SamplingConfig,
    faults: FaultDetection,
    folder: Path,
    clock: Callable[[], float],
) -> tuple[AgentReport, StuckWorker | None]:
    """Sample all GPUs once, and return the report. It takes at most the plan's interval."""
    counts = DerivedFields(faults.policy, plan.interval, plan.interval)
    service = AgentService(
        node,
        plan,
        faults,
        counts,
        CheckpointFile(StateFolder(folder), _CHECKPOINT),
        counts_gpus=True,
    )
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(service.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(plan.interval):
                await _settled(service)
        report = service.report
        running.cancel()
    pids = (terminating.worker.process.pid for terminating in service.pool.stuck)
    stuck_workers = (StuckWorker(pid, start, clock()) for pid in pids if (start := start_of(pid)))
    return report, next(stuck_workers, None)


def report_on(
    stuck_worker: StuckWorker, node: str, host_root: Path, hung_after: float, now: float
) -> AgentReport:
    """Return a report without sampling, which would only add another stuck worker."""
    boot, age = boot_id(host_root), now - stuck_worker.killed_at
    detail = f"a worker is still blocked in the driver {span(age)} after SIGKILL"
    fault = Fault(f"stuck-{stuck_worker.start}", Code.DRIVER_HUNG, detail, now, boot=boot)
    faults = (fault,) if age > hung_after else ()
    driver = Driver(DriverState.HUNG, detail)
    return AgentReport(SCHEMA, node, "", 0, now, boot, 0, 0, None, driver, (), faults)


def start_of(pid: int) -> str | None:
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        return None if state == "Z" else fields[18]
    return None


async def _settled(service: AgentService) -> None:
    def is_asking() -> bool:
        state = service.report.driver.state
        return not service.sample_cache.samples and state in (
            DriverState.STARTING,
            DriverState.HUNG,
        )

    await _while(is_asking)
    await _while(lambda: not service.is_settled)


async def _while(condition: Callable[[], bool]) -> None:
    await asyncio.sleep(_POLL)
    while condition():  # noqa: ASYNC110 (the end of a round is no news)
        await asyncio.sleep(_POLL)
