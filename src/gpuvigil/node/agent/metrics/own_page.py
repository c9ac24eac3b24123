"""Renders the agent's own metrics, `gpuvigil_agent_*`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpuvigil import __version__
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.model.agent_report import DriverState, GpuStatus, Health
from gpuvigil.core.model.check_report import CheckReport, CheckResult
from gpuvigil.core.model.scrape import AGENT_SAMPLED_AT
from gpuvigil.formats.metrics.exposition import Pairs, family, labels
from gpuvigil.node.agent.service import AgentService

_CAUSES = ("hung", "crashed", "nvml-error")
_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


def steady_part(service: AgentService, now: float) -> str:
    """Return the metrics that change only with the service's revision."""
    return "".join(_steady_families(service, now))


def moving_part(service: AgentService, now: float) -> str:
    sample, pool = service.sample_cache.last_sample, service.pool
    workers = sum(_resident(worker.process.pid) for worker in pool.working)
    memory = [([("process", "server")], _resident(os.getpid())), ([("process", "worker")], workers)]
    age = [((), now - sample[0])] if sample else []
    return (
        _own("sample_age_seconds", "gauge", "Seconds since any GPU last gave a sample.", age)
        + _own(
            "workers_stuck", "gauge", "Killed workers that have not ended.", [((), len(pool.stuck))]
        )
        + _own("resident_memory_bytes", "gauge", "Resident memory.", memory)
    )


def _steady_families(service: AgentService, now: float) -> Iterator[str]:
    report, sample_cache = service.report, service.sample_cache
    by_pci = {gpu.device_key: gpu for gpu in report.gpus}
    versions = [("version", __version__), ("driver_version", report.driver.version)]
    yield _own("info", "gauge", "The versions in use.", [(versions, 1)])
    states = (([("state", it)], int(it is report.driver.state)) for it in DriverState)
    yield _own("driver_state", "gauge", "1 for the driver's current state.", states)
    sampled_at = service.time_of_day(sample_cache.last_sample[1]) if sample_cache.last_sample else 0
    yield family(AGENT_SAMPLED_AT, "gauge", "When any GPU last gave a sample.", [("", sampled_at)])
    expected = [] if report.expected is None else [((), report.expected)]
    yield _own("gpus_expected", "gauge", "GPUs on the PCI bus.", expected)
    seen = sum(gpu.health is Health.RESPONDING for gpu in report.gpus)
    yield _own("gpus_seen", "gauge", "GPUs with a fresh sample.", [((), seen)])
    healths = (([*_about(gpu), ("state", gpu.health)], 1) for gpu in report.gpus)
    yield _own("gpu_state", "gauge", "1 for each GPU's current state.", healths)
    failures = (
        ([*_about(gpu), ("field", field), ("nvml_error", code)], 1)
        for reading in sample_cache.readings(now)
        for gpu in report.gpus
        if gpu.index == reading.index
        for field, code in reading.failed.items()
    )
    yield _own("field_failed", "gauge", "1 for a supported field that NVML fails on.", failures)
    faults = (
        ([("UUID", it.gpu), ("pci", it.pci), ("code", it.code), ("xid", it.xid or "")], 1)
        for it in report.faults
        if not it.recovered
    )
    yield _own("fault", "gauge", "1 for each active fault.", faults)
    checks = report.checks or CheckReport()
    yield _own(
        "check",
        "gauge",
        "1 for each part that a check finds wrong.",
        ((_of_check(it), 1) for it in checks.results),
    )
    skipped = (([("check", name)], int(name not in checks.judged)) for name in CHECKS)
    yield _own("check_skipped", "gauge", "1 for a check that cannot judge every part.", skipped)
    xids = (
        ([*_about(by_pci[pci]), ("xid", code)], count)
        for pci, code, count in service.counts.xid_totals()
        if pci in by_pci
    )
    yield _own("xids_total", "counter", "XIDs since the agent started.", xids)
    # A series that starts at 1 shows no increase. The index is left out: a lost GPU may have none.
    totals = (
        (_about(gpu)[1:], service.counts.all_xids(gpu.device_key))
        for gpu in report.gpus
        if gpu.monitored or service.counts.all_xids(gpu.device_key)
    )
    yield _own("xid_events_total", "counter", "XIDs of any code. It starts at 0.", totals)
    unknowns = (
        ([("UUID", it.gpu), ("pci", it.pci), ("cause", it.cause)], 1) for it in report.unknowns
    )
    yield _own("unknown", "gauge", "1 for each reason why a fault may have been missed.", unknowns)
    yield _own(
        "samples_total", "counter", "Completed samples of all GPUs.", [((), sample_cache.samples)]
    )
    is_good = [((), int(not report.policy_error))]
    yield _own("policy_ok", "gauge", "0 if the changed policy file is not valid.", is_good)
    restarts = (([("cause", cause)], sample_cache.restarts[cause]) for cause in _CAUSES)
    yield _own("worker_restarts_total", "counter", "Workers that had to be replaced.", restarts)


def _of_check(result: CheckResult) -> Pairs:
    part = result.part
    return [
        ("check", result.check),
        ("severity", result.severity),
        ("part", part.label),
        ("UUID", part.gpu),
        ("pci", part.slot),
        ("fault", "true" if result.has_fault else "false"),
    ]


def _about(gpu: GpuStatus) -> list[tuple[str, object]]:
    return [("gpu", "" if gpu.index is None else gpu.index), ("UUID", gpu.uuid), ("pci", gpu.pci)]


def _own(name: str, kind: str, about: str, rows: Iterable[tuple[Pairs, float]]) -> str:
    return family(
        f"gpuvigil_agent_{name}", kind, about, ((labels(it), value) for it, value in rows)
    )


def _resident(pid: int) -> int:
    with suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:  # noqa: PTH123
        return int(file.read(128).split()[1]) * _PAGE_SIZE
    return 0
