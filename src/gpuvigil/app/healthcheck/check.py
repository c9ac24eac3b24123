"""One run of the health check: look at the GPUs, compare with Slurm, and settle the drain."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from gpuvigil.app.healthcheck import checkpoint as memories
from gpuvigil.app.healthcheck.lock import Result
from gpuvigil.config.healthcheck import Settings
from gpuvigil.controllers.node_healthcheck import follow, settle_own
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health import gpu_count
from gpuvigil.core.health.gpu_count import Counts
from gpuvigil.core.health.node_faults import Docket
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import AgentReport, Witness
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.text import counted, span
from gpuvigil.formats.logs.xids import catalogue
from gpuvigil.formats.slurm.nodes import SlurmNode
from gpuvigil.node import one_shot
from gpuvigil.node.agent.service import Faults
from gpuvigil.node.host import has_mig_instances
from gpuvigil.node.state import StateFolder
from gpuvigil.platforms.slurm.nodes import is_out_of_service, our_drain
from gpuvigil.platforms.slurm.scontrol import Controller, is_slurm_host
from gpuvigil.platforms.slurm.self_drainer import OwnMarker
from gpuvigil.storage.file_store import StateDir
from gpuvigil.storage.ledger_client import Keeper

log = logging.getLogger(__name__)

_SLURM_CALL, _ALL_SLURM_CALLS = 10.0, 18.0


async def check(name: str, settings: Settings, state: StateFolder, for_a_job: bool) -> Result:
    """`for_a_job` is set in a prolog or an epilog, which asks Slurm only when it must."""
    memory, keeper = memories.recall(state), Keeper(StateDir(state.folder), state.now)
    controller = Controller(_SLURM_CALL, settings.scontrol)
    asks_slurm = _has_slurm(settings) and not (for_a_job and memory.counts.slurms is not None)
    (report, straggler), record = await asyncio.gather(
        _look(name, settings, memory.straggler, state.now),
        _record(controller, name) if asks_slurm else asyncio.sleep(0),
    )
    counts, shortage = _compared(report, memory.counts, record, settings, state)
    # A GPU's own fault says more than the count does.
    if counts.fault and (counts.fault.over or all(it.over for it in report.faults)):
        report = replace(report, faults=(*report.faults, counts.fault))

    # The hold keeps a drained node drained. It takes none out that a person has put back.
    is_in_service = isinstance(record, SlurmNode) and not is_out_of_service(record)
    docket = Docket(name, hold := 0 if is_in_service else settings.hold)
    docket.cases, docket.doubts, docket.release = memory.cases, memory.doubts, memory.release
    word, is_drained = Witness(report, trusted=True), False
    try:
        follow(docket, name, word, await keeper.read(), keeper.clock())
        is_ours = isinstance(record, SlurmNode) and our_drain(record)
        if settings.drain and (docket.cases or is_ours):
            marker = OwnMarker(controller, name, settings.max_quarantine_percent)
            await _settle(docket, name, word, keeper, marker, hold)
            is_drained = marker.is_out_of_service
    finally:
        current = memories.Memory(
            memories.VERSION, dict(docket.cases), straggler, docket.doubts, docket.release, counts
        )
        if current != memory:
            memories.keep(state, current)

    doubt = shortage.detail if shortage else _doubt(report, counts, record)
    cases = [case for case in docket.cases.values() if not case.waived]
    is_mended = all(case.sound_since is not None for case in cases)
    return Result(
        tuple(_lines(docket, report, doubt)), bool(cases), is_mended, is_drained, not doubt
    )


def _has_slurm(settings: Settings) -> bool:
    is_named = settings.drain or settings.scontrol != Settings().scontrol
    return is_named or is_slurm_host(os.environ)


async def _record(controller: Controller, name: str) -> SlurmNode | PlatformError:
    try:
        return await controller.node(name) or PlatformError(f"Slurm has no node named {name}")
    except PlatformError as error:
        return error


async def _look(
    name: str, settings: Settings, straggler: one_shot.Straggler | None, clock: Callable[[], float]
) -> tuple[AgentReport, one_shot.Straggler | None]:
    if straggler and straggler.is_there:
        report = one_shot.report_on(
            straggler, name, settings.host_root, settings.hung_after, clock()
        )
        return report, straggler
    policy = XidPolicy(
        catalogue(), settings.fatal_xids, settings.harmless_xids, settings.strict_xids
    )
    plan = one_shot.brief_plan(settings.deadline, settings.host_root, settings.driver_root)
    faults = Faults(policy, settings.kernel_log, settings.hung_after)
    report, straggler = await one_shot.look(name, plan, faults, settings.state_dir, clock)
    return replace(report, time=clock()), straggler


def _compared(
    report: AgentReport,
    counts: Counts,
    record: SlurmNode | PlatformError | None,
    settings: Settings,
    state: StateFolder,
) -> tuple[Counts, gpu_count.Shortage | None]:
    if isinstance(record, SlurmNode):
        counts = replace(counts, slurms=0 if record.gres.mig_devices else record.gres.gpus)
    shortage = gpu_count.shortage_of(report, counts, has_mig_instances(settings.host_root))
    # One settings file may serve nodes with no GPU too.
    has_gpus = bool(gpu_count.gpus_present(report) or counts.slurms)
    required = settings.require_gpus and has_gpus and not state.pause_left()
    return replace(
        counts,
        most_seen=max(counts.most_seen, gpu_count.gpus_present(report)),
        fault=gpu_count.fault_of(shortage, report, counts.fault, required),
    ), shortage


async def _settle(
    docket: Docket, name: str, word: Witness, keeper: Keeper, marker: OwnMarker, hold: float
) -> None:
    try:
        async with asyncio.timeout(_ALL_SLURM_CALLS):
            async for change in settle_own(docket, name, word, keeper, marker, hold):
                log.warning("%s", change.detail)
    except TimeoutError:
        log.warning("the drain is left to the next check: no turn in %s", span(_ALL_SLURM_CALLS))
    except PlatformError as error:
        log.warning("the drain is not changed: %s", error)


def _doubt(report: AgentReport, counts: Counts, record: SlurmNode | PlatformError | None) -> str:
    if counts.slurms is None and isinstance(record, PlatformError):
        return f"we cannot tell how many GPUs Slurm expects: {record}"
    unsound = (
        f"the GPU at {it.pci} needs a reset or repair" for it in report.gpus if not it.is_sound
    )
    return next(unsound, "")


def _lines(docket: Docket, report: AgentReport, doubt: str) -> Iterator[tuple[int, str]]:
    findings = list(docket.findings())
    for it in findings:
        is_fault = it.kind is Kind.GPU
        level, verdict = (logging.ERROR, "faulty") if is_fault else (logging.WARNING, "unknown")
        yield level, f"{verdict}: {it.code}: {it.evidence}. {it.remedy}"
    if doubt and all(it.kind is not Kind.GPU for it in findings):
        yield logging.WARNING, f"unknown: {doubt}"
    elif not findings:
        yield logging.INFO, f"ok: {counted(len(report.gpus), 'GPU')}"
