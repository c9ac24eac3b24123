"""Writes the agent's log: one line for each change, and none while nothing changes."""

import logging

from msgspec.structs import replace

from gpuvigil.core.model.agent_report import AgentReport, DriverState, Health
from gpuvigil.core.text import counted
from gpuvigil.formats.text import printable

log = logging.getLogger(__name__)


def log_changes(old: AgentReport, new: AgentReport) -> None:
    driver = new.driver
    if (driver.state, driver.detail) != (old.driver.state, old.driver.detail):
        if driver.state is DriverState.READY and not driver.detail:
            responding = sum(gpu.health is Health.RESPONDING for gpu in new.gpus)
            log.info("driver %s: sampling %s", driver.version, counted(responding, "GPU"))
        elif driver.state is not DriverState.STARTING:
            log.warning("no GPU is served (%s): %s", driver.state, driver.detail)
    for gpu in set(new.gpus) - set(old.gpus):
        if gpu.detail:
            log.warning("%s is %s: %s", gpu.name, gpu.health, gpu.detail)
    _log_faults(old, new)
    _log_checks(old, new)
    for unknown in set(new.unknowns) - set(old.unknowns):
        log.warning(
            "a fault may have been missed (%s): %s", unknown.cause, printable(unknown.detail)
        )
    for gpu_event in set(new.gpu_events) - set(old.gpu_events):
        log.info("%s", printable(gpu_event.detail))


def _log_checks(old: AgentReport, new: AgentReport) -> None:
    before, after = (
        {it.id: it for it in each.checks.results} if each.checks else {} for each in (old, new)
    )
    for words, results, others in (("ended", before, after), ("found", after, before)):
        for it in (it for key, it in results.items() if key not in others and not it.has_fault):
            where = f"GPU {it.part.label} ({it.part.gpu})" if it.part.gpu else it.part.label
            log.warning("%s %s on %s: %s", it.check, words, where, printable(it.evidence))


def _log_faults(old: AgentReport, new: AgentReport) -> None:
    known = {(fault.device_key, fault.detail, fault.recovered) for fault in old.faults}
    known_xids = {(it.device_key, it.xid) for it in old.faults}
    known_xids |= {(it.device_key, other.xid) for it in old.faults for other in it.other_xids}
    for fault in new.faults:
        name = replace(fault, index=new.index_of(fault.gpu, fault.pci)).gpu_name
        where = name if fault.device_key else "this node"
        if (fault.device_key, fault.detail, fault.recovered) not in known:
            told = f"recovered: {fault.recovery_evidence}" if fault.recovered else fault.detail
            log.warning("%s on %s: %s", fault.code, where, printable(told))
        for other in fault.other_xids:
            if (fault.device_key, other.xid) not in known_xids:
                log.warning("also on %s: %s", where, printable(other.detail))
