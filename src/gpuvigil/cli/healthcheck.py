"""`gpuvigil-healthcheck`."""

import asyncio
import fcntl
import logging
import os
import subprocess
import sys
from collections.abc import Callable

import click

from gpuvigil import __version__
from gpuvigil.cli import healthcheck_memory as memories
from gpuvigil.cli.healthcheck_log import log_to_syslog
from gpuvigil.cli.healthcheck_settings import (
    DEFAULT_FILE,
    VARIABLE,
    Settings,
    load_settings,
    own_name,
)
from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.control.keeper import Keeper
from gpuvigil.control.self_check import follow, settle_own
from gpuvigil.core.docket import Docket
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.findings import Kind
from gpuvigil.core.witness import AgentReport, DriverState, Witness
from gpuvigil.core.words import counted, span
from gpuvigil.core.xid_policy import XidPolicy
from gpuvigil.formats.address import exporter_url
from gpuvigil.formats.xids import catalogue
from gpuvigil.node import checkup
from gpuvigil.node.agent.station import Faults
from gpuvigil.node.state import StateFolder
from gpuvigil.platforms.slurm.controller import Controller
from gpuvigil.platforms.slurm.own_marker import OwnMarker
from gpuvigil.platforms.state_dir import StateDir

log = logging.getLogger(__name__)

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/slurm/bin"
_SLURM_CALL, _ALL_SLURM_CALLS = 10.0, 18.0


@click.command(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=f"Its settings are in {DEFAULT_FILE}, or in the file that {VARIABLE} names.",
)
@click.version_option(__version__, prog_name="gpuvigil-healthcheck")
def healthcheck() -> None:
    """Slurm's HealthCheckProgram: look for faults of this node's GPUs. If its settings allow, it
    drains and undrains the node, and repairs its exporter.

    Exits 1 while a GPU has a fault, 2 if the check could not be made, and else 0.
    """
    log_to_syslog(and_stdout=True)
    os.environ.setdefault("PATH", _PATH)
    try:
        settings = load_settings()
        if settings.slurm_conf:
            os.environ["SLURM_CONF"] = str(settings.slurm_conf)
        state = StateFolder(settings.state_dir)
        with state.open_lock("healthcheck.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _keep_workers_off_stderr()
            sys.exit(asyncio.run(_check(own_name(), settings, state)))
    except BlockingIOError:
        log.error("not checked: another health check is still running")
    except (InputError, PlatformError) as error:
        log.error("not checked: %s", error)
    except Exception:
        # Python would exit 1, for which NHC drains the node.
        log.exception("not checked")
    sys.exit(2)


async def _check(name: str, settings: Settings, state: StateFolder) -> bool:
    """Whether a fault stands."""
    memory, keeper = memories.recall(state), Keeper(StateDir(state.folder), state.now)
    report, straggler = await _look(name, settings, memory.straggler, state.now)
    docket, word = Docket(name, settings.hold), Witness(report, trusted=True)
    docket.cases, docket.doubts, docket.release = memory.cases, memory.doubts, memory.release
    try:
        follow(docket, name, word, await keeper.read(), keeper.clock())
        if settings.drain:
            await _settle(docket, name, word, keeper, settings)
    finally:
        current = memories.Memory(
            memories.VERSION, dict(docket.cases), straggler, docket.doubts, docket.release
        )
        if current != memory:
            memories.keep(state, current)

    findings = list(docket.findings())
    for finding in findings:
        is_fault = finding.kind is Kind.GPU
        level, verdict = (logging.ERROR, "faulty") if is_fault else (logging.WARNING, "unknown")
        log.log(level, "%s: %s: %s. %s", verdict, finding.code, finding.evidence, finding.remedy)
    if any(finding.kind is Kind.GPU for finding in findings):
        return True
    if doubt := _doubt(report):
        log.warning("unknown: %s", doubt)
        return False
    if not findings:
        log.info("ok: %s", counted(len(report.gpus), "GPU"))
    if settings.repair:
        _start_repair(settings)
    return False


async def _look(
    name: str, settings: Settings, straggler: checkup.Straggler | None, clock: Callable[[], float]
) -> tuple[AgentReport, checkup.Straggler | None]:
    if straggler and straggler.is_there:
        report = checkup.report_on(
            straggler, name, settings.host_root, settings.hung_after, clock()
        )
        return report, straggler
    policy = XidPolicy(
        catalogue(), settings.fatal_xids, settings.harmless_xids, settings.strict_xids
    )
    plan = checkup.brief_plan(settings.deadline, settings.host_root, settings.driver_root)
    faults = Faults(policy, settings.kernel_log, settings.hung_after)
    return await checkup.look(name, plan, faults, settings.state_dir, clock)


async def _settle(
    docket: Docket, name: str, word: Witness, keeper: Keeper, settings: Settings
) -> None:
    controller = Controller(_SLURM_CALL, settings.scontrol)
    marker = OwnMarker(controller, name, settings.max_quarantine_percent)
    try:
        async with asyncio.timeout(_ALL_SLURM_CALLS):
            async for change in settle_own(docket, name, word, keeper, marker, settings.hold):
                log.warning("%s", change.detail)
    except TimeoutError:
        log.warning("the drain is left to the next check: no turn in %s", span(_ALL_SLURM_CALLS))
    except PlatformError as error:
        log.warning("the drain is not changed: %s", error)


def _doubt(report: AgentReport) -> str | None:
    driver = report.driver
    if driver.state is not DriverState.READY or not report.gpus:
        return driver.detail or "NVML has not answered in time"
    unwell = (f"the GPU at {it.pci} is {it.health}" for it in report.gpus if not it.is_sound)
    return next(unwell, None)


def _start_repair(settings: Settings) -> None:
    """It takes longer than Slurm lets us live, so it gets a session of its own."""
    # That process has nobody to tell of a bad setting.
    exporter_url(settings.exporter, "http", 9400)
    if settings.restart_command:
        RestartCommand.parse(settings.restart_command, 0)
    command = [sys.executable, "-P", "-m", "gpuvigil.cli.healthcheck_repair"]
    nowhere = subprocess.DEVNULL
    subprocess.Popen(command, stdin=nowhere, stdout=nowhere, start_new_session=True)


def _keep_workers_off_stderr() -> None:
    """One that is stuck in the driver would hold our caller's pipe open."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
