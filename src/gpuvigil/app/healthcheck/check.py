"""Runs one health check: checks the GPUs, compares with Slurm, and drains or undrains the node."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from gpuvigil.app.healthcheck import checkpoint as checkpoints
from gpuvigil.app.healthcheck.lock import Result
from gpuvigil.config.healthcheck import HealthcheckConfig
from gpuvigil.config.policy import load_policy
from gpuvigil.controllers.node_healthcheck import OwnNode, reconcile_own_drain
from gpuvigil.core.checks.node_checks import NodeChecks, check_rules
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health import gpu_count
from gpuvigil.core.health.fault_findings import RemedyContext
from gpuvigil.core.health.gpu_count import GpuCounts
from gpuvigil.core.health.node_faults import NodeFaults
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import AgentReport, ReceivedReport
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.text import counted, span
from gpuvigil.formats.slurm.nodes import SlurmNode
from gpuvigil.node import one_shot
from gpuvigil.node.agent.check_file import HEALTHCHECKS_FILE
from gpuvigil.node.agent.service import FaultDetection
from gpuvigil.node.host import has_mig_instances
from gpuvigil.node.state import StateFolder
from gpuvigil.platforms.slurm.nodes import is_out_of_service, our_drain, slurm_runbook
from gpuvigil.platforms.slurm.scontrol import Scontrol, is_slurm_host
from gpuvigil.platforms.slurm.self_drainer import SelfDrainer
from gpuvigil.storage.file_store import FileStore
from gpuvigil.storage.ledger_client import LedgerClient

log = logging.getLogger(__name__)

_SLURM_CALL, _ALL_SLURM_CALLS = 10.0, 18.0


async def check(
    name: str, settings: HealthcheckConfig, state: StateFolder, for_a_job: bool
) -> Result:
    """`for_a_job` is set in a prolog or an epilog, which asks Slurm only when it must."""
    checkpoint, ledger_client = (
        checkpoints.load(state),
        LedgerClient(FileStore(state.folder), state.now),
    )
    policy = load_policy(settings.policy_config)
    scontrol = Scontrol(_SLURM_CALL, settings.scontrol)
    asks_slurm = _has_slurm(settings) and not (for_a_job and checkpoint.counts.slurms is not None)
    (report, stuck_worker), record = await asyncio.gather(
        _sample_gpus(name, settings, policy.xids, checkpoint.stuck_worker, state.now),
        _record(scontrol, name) if asks_slurm else asyncio.sleep(0),
    )
    counts, shortage = _compared(report, checkpoint.counts, record, settings, state)
    # A GPU's own fault says more than the count does.
    if counts.fault and (counts.fault.recovered or all(it.recovered for it in report.faults)):
        report = replace(report, faults=(*report.faults, counts.fault))

    # The hold keeps a drained node drained. It does not drain a node that a person has resumed.
    is_in_service = isinstance(record, SlurmNode) and not is_out_of_service(record)
    node_faults = NodeFaults(name, hold := 0 if is_in_service else settings.hold)
    node_faults.tracked_faults, node_faults.tracked_unknowns, node_faults.release = (
        checkpoint.tracked_faults,
        checkpoint.tracked_unknowns,
        checkpoint.release,
    )
    checks, is_drained = NodeChecks(settings.check_times), False
    checks.seen_at = checkpoint.results
    node, rules = (
        Node(name, commands=slurm_runbook(name)),
        check_rules(policy.checks, _flags(settings)),
    )
    own = OwnNode(node, ReceivedReport(report, trusted=True), node_faults, checks, rules)
    try:
        await own.keep_accepted(ledger_client)
        is_ours = isinstance(record, SlurmNode) and our_drain(record)
        if settings.drain and (node_faults.tracked_faults or is_ours):
            isolator = SelfDrainer(scontrol, name, policy)
            await _reconcile(own, ledger_client, isolator, hold)
            is_drained = isolator.is_out_of_service
    finally:
        current = checkpoints.HealthcheckCheckpoint(
            checkpoints.VERSION,
            dict(node_faults.tracked_faults),
            stuck_worker,
            node_faults.tracked_unknowns,
            node_faults.release,
            counts,
            checks.seen_at,
        )
        if current != checkpoint:
            checkpoints.save(state, current)

    doubt = shortage.detail if shortage else _doubt(report, counts, record)
    tracked_faults = [
        tracked for tracked in node_faults.tracked_faults.values() if not tracked.acknowledged
    ]
    is_recovered = all(tracked.healthy_since is not None for tracked in tracked_faults)
    return Result(
        tuple(_lines(own, doubt, RemedyContext(policy.xids, rules.flags))),
        bool(tracked_faults),
        is_recovered,
        is_drained,
        not doubt,
    )


def _has_slurm(settings: HealthcheckConfig) -> bool:
    is_named = settings.drain or settings.scontrol != HealthcheckConfig().scontrol
    return is_named or is_slurm_host(os.environ)


async def _record(scontrol: Scontrol, name: str) -> SlurmNode | PlatformError:
    try:
        return await scontrol.node(name) or PlatformError(f"Slurm has no node named {name}")
    except PlatformError as error:
        return error


async def _sample_gpus(
    name: str,
    settings: HealthcheckConfig,
    policy: XidPolicy,
    stuck_worker: one_shot.StuckWorker | None,
    clock: Callable[[], float],
) -> tuple[AgentReport, one_shot.StuckWorker | None]:
    if stuck_worker and stuck_worker.is_there:
        report = one_shot.report_on(
            stuck_worker, name, settings.host_root, settings.hung_after, clock()
        )
        return report, stuck_worker
    plan = one_shot.one_shot_sampling(settings.deadline, settings.host_root, settings.driver_root)
    faults = FaultDetection(
        policy, settings.kernel_log, settings.hung_after, settings.check_times, HEALTHCHECKS_FILE
    )
    report, stuck_worker = await one_shot.check_once(name, plan, faults, settings.state_dir, clock)
    return replace(report, time=clock()), stuck_worker


def _compared(
    report: AgentReport,
    counts: GpuCounts,
    record: SlurmNode | PlatformError | None,
    settings: HealthcheckConfig,
    state: StateFolder,
) -> tuple[GpuCounts, gpu_count.Shortage | None]:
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


async def _reconcile(
    own: OwnNode, ledger_client: LedgerClient, isolator: SelfDrainer, hold: float
) -> None:
    try:
        async with asyncio.timeout(_ALL_SLURM_CALLS):
            async for change in reconcile_own_drain(own, ledger_client, isolator, hold):
                log.warning("%s", change.detail)
    except TimeoutError:
        log.warning(
            "the drain is left to the next check: the lock was not free within %s",
            span(_ALL_SLURM_CALLS),
        )
    except PlatformError as error:
        log.warning("the drain is not changed: %s", error)


def _doubt(report: AgentReport, counts: GpuCounts, record: SlurmNode | PlatformError | None) -> str:
    if counts.slurms is None and isinstance(record, PlatformError):
        return f"it is not known how many GPUs Slurm expects: {record}"
    unhealthy = (f"{it.name} needs a reset or repair" for it in report.gpus if not it.is_healthy)
    return next(unhealthy, "")


def _flags(settings: HealthcheckConfig) -> tuple[str, ...]:
    is_default = settings.state_dir == HealthcheckConfig().state_dir
    return () if is_default else (f"--state-dir={settings.state_dir}",)


def _lines(own: OwnNode, doubt: str, context: RemedyContext) -> Iterator[tuple[int, str]]:
    found, judgement = list(own.faults.findings(own.node, context)), own.checks.judgement
    for each in judgement.degraded:
        yield logging.WARNING, f"degraded: {each.check}: {each.described}. {each.remedy}"
    findings = [it for it in found if it.kind is not Kind.NOTE]
    for it in findings:
        is_fault = it.kind is Kind.GPU
        level, verdict = (logging.ERROR, "faulty") if is_fault else (logging.WARNING, "unknown")
        yield level, f"{verdict}: {it.code}: {it.evidence}. {it.remedy}"
    if doubt and all(it.kind is not Kind.GPU for it in findings):
        yield logging.WARNING, f"unknown: {doubt}"
    elif not findings:
        notes = [f"{it.code}: {it.evidence}" for it in found]
        notes += (
            f"{it.check}: {it.described}" for it in judgement.found if it.severity is Severity.NOTE
        )
        gpus = counted(len(own.answer.report.gpus), "GPU")
        yield logging.INFO, "; ".join((f"ok: {gpus}", *notes))
