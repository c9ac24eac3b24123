"""Runs one health check, and chooses the exit code that Slurm needs."""

import asyncio
import logging
import os
import subprocess
import sys

from gpuvigil.app.healthcheck.check import check
from gpuvigil.app.healthcheck.checkpoint import load
from gpuvigil.app.healthcheck.lock import Result, run_once
from gpuvigil.app.healthcheck.syslog import log_to_syslog
from gpuvigil.config.healthcheck import (
    HealthcheckConfig,
    load_settings,
    own_name,
)
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.health.fault_names import described
from gpuvigil.formats.address import EXPORTER_PORT, exporter_url
from gpuvigil.node.state import StateFolder

log = logging.getLogger(__name__)

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/slurm/bin"
_PROLOG, _EPILOG = "prolog_slurmd", "epilog_slurmd"
_LONGEST_WAIT = 15.0


def run_healthcheck() -> int:
    """Return the exit code."""
    log_to_syslog(and_stdout=True)
    os.environ.setdefault("PATH", _PATH)
    context = os.environ.get("SLURM_SCRIPT_CONTEXT", "")
    for_a_job = context in (_PROLOG, _EPILOG)
    try:
        settings = load_settings()
        result = _result(settings, for_a_job)
        for level, line in result.lines:
            log.log(level, "%s", line)
        if settings.repair and result.gpus_answer and not (result.has_fault or for_a_job):
            _start_repair(settings)
        return int(_fails_the_job(result, settings, context) if for_a_job else result.has_fault)
    except (InputError, PlatformError) as error:
        log.error("not checked: %s", error)
    except Exception:
        # Python would exit 1, for which NHC drains the node.
        log.exception("not checked")
    # Slurm drains a node for any failure of a prolog or an epilog.
    return 0 if for_a_job else 2


def _result(settings: HealthcheckConfig, for_a_job: bool) -> Result:
    if settings.slurm_conf:
        os.environ["SLURM_CONF"] = str(settings.slurm_conf)
    state = StateFolder(settings.state_dir)
    _keep_workers_off_stderr()
    patience = min(settings.deadline, _LONGEST_WAIT)
    result = run_once(
        state, patience, lambda: asyncio.run(check(own_name(), settings, state, for_a_job))
    )
    if result:
        return result
    tracked_faults = load(state).tracked_faults.values()
    faults = [it.fault for it in tracked_faults if not it.acknowledged and it.healthy_since is None]
    lines = [(logging.ERROR, f"faulty: {it.code}: {described(it)}") for it in faults]
    busy = (logging.WARNING, "unknown: another health check is still running")
    return Result((*lines, busy), has_fault=bool(faults))


def _fails_the_job(result: Result, settings: HealthcheckConfig, context: str) -> bool:
    """Return whether a prolog or an epilog should fail.

    Slurm then drains the node, with no budget. So with `drain = true`, only a prolog fails, and
    only on a node that is already drained. That keeps the job from starting.
    """
    if not result.has_fault or result.is_recovered:
        return False
    return not settings.drain or (context == _PROLOG and result.is_drained)


def _start_repair(settings: HealthcheckConfig) -> None:
    """Start a repair in its own session, because Slurm would kill it with the health check."""
    # Validate the settings here, because that process cannot print an error.
    exporter_url(settings.exporter, "http", EXPORTER_PORT)
    settings.repair_config.command()
    command = [sys.executable, "-P", "-m", "gpuvigil.app.healthcheck.repair"]
    nowhere = subprocess.DEVNULL
    subprocess.Popen(command, stdin=nowhere, stdout=nowhere, start_new_session=True)


def _keep_workers_off_stderr() -> None:
    """Keep workers from inheriting stderr. A stuck one would keep our caller's pipe open."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
