"""Reads a node's current problems from a watch's state, and says how an incident has ended."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.history.incident import DEGRADED, FAULT, HARDWARE, GpuFacts, Incident
from gpuvigil.core.model.agent_report import AgentReport, Fault, Health, KernelLine
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.text import clipped, slot_of

NOT_FOUND = "it is no longer found"

_RELEASED = "released by a person"
_LONGEST_EVIDENCE = 400
_NEAR = 60.0
_GPU_NAME = re.compile(r"(?:GPU \S+|the GPU) \([^)]*\): ")
_PCI = re.compile(r"[^)]*?PCI ([0-9a-f:]+)")
_XID = re.compile(r"\bXID (\d{1,9})\b")
_PROCESS = re.compile(r"\): (\d+), pid='?(\d+)'?, (?:name=(.{0,15}?), )?")


def gpus_of(state: NodeState) -> list[GpuFacts]:
    """Return what the agent, the page and the platform know of each GPU."""
    received, scrapes = state.scrapes.received, state.scrapes
    told = [
        GpuFacts(it.uuid, it.name.index, it.pci, "", _serial(it.serial), it.model)
        for it in (received.report.gpus if received else ())
    ]
    on_page = [
        GpuFacts(it.uuid, it.index, slot_of(it.pci), "", _serial(it.serial), it.model)
        for it in (
            *(series.gpu for series in scrapes.gpu_series.values()),
            *scrapes.xid_only.values(),
        )
    ]
    listed = [
        GpuFacts(it.uuid, "", slot_of(it.pci), it.dra_device, "", it.model)
        for it in state.node.known_gpus
    ]
    gpus: list[GpuFacts] = []
    for gpu in filter(None, (*told, *on_page, *listed)):
        at = next((at for at, it in enumerate(gpus) if it.is_same(gpu)), len(gpus))
        gpus[at : at + 1] = [gpus[at].completed(gpu) if at < len(gpus) else gpu]
    return gpus


def answering(state: NodeState) -> set[str]:
    """Return the UUIDs of the GPUs that answer the node's agent."""
    told = state.scrapes.received.report.gpus if state.scrapes.received else ()
    return {it.uuid for it in told if it.health is Health.RESPONDING}


def driver_of(state: NodeState) -> str:
    received, page = state.scrapes.received, state.scrapes.page
    return (received.report.driver.version if received else "") or (page.driver if page else "")


def vbios_of(state: NodeState) -> str:
    trait = state.checks.own.traits.get("version-skew", {}).get("VBIOS")
    return str(trait.value) if trait else state.scrapes.page.vbios if state.scrapes.page else ""


def current_incidents(state: NodeState, now: float, uptime: float) -> list[Incident]:
    """Return one for each problem. `uptime` is `now` on the clock of the node's scrapes."""
    found: list[Incident] = []
    candidates = [
        *_faults(state, now, uptime),
        *_checks(state, now),
        *_findings(state, now, uptime),
    ]
    gpus = gpus_of(state) if any(it.gpu for it in candidates) else []
    for it in candidates:
        gpu = it.gpu.completed(next(filter(it.gpu.is_same, gpus), it.gpu))
        if not any(map((it := replace(it, gpu=gpu)).is_about_the_same, found)):
            found.append(it)
    return found


def of_findings(node: str, findings: Sequence[Finding], now: float) -> Iterator[Incident]:
    for it in findings:
        # A failed check is recorded under its own name.
        if it.kind is not Kind.NOTE and it.code not in (Code.UNDECIDED, Code.CHECK_FAILED):
            name, is_fault = _GPU_NAME.match(it.evidence), it.kind is Kind.GPU
            pci = _PCI.match(name[0]) if name and is_fault else None
            gpu, xid = GpuFacts(it.gpu or "", pci=pci[1] if pci else ""), _XID.search(it.evidence)
            evidence = it.evidence[name.end() :] if name and gpu else it.evidence
            yield Incident(
                node,
                it.code.value,
                it.kind.value,
                now,
                clipped(evidence, _LONGEST_EVIDENCE),
                gpu,
                int(xid[1]) if xid and is_fault else None,
            )


def ending_of(state: NodeState, ledger: Ledger, incident: Incident) -> str | None:
    """Return None while missing data could hide the problem."""
    if not state.debounced:
        return None
    shown = state.debounced.shown
    if incident.kind in HARDWARE and not shown.node.is_excluded:
        return _hardware_ending(state, ledger, incident)
    is_unseen = incident.kind != Kind.SIGHT and Code.NO_ACCESS in shown.problems
    if is_unseen or Code.UNDECIDED in shown.problems or shown.node.starting:
        return None
    unavailable = shown.node.unavailable
    return f"the node is {unavailable.state}: {unavailable.reason}" if unavailable else NOT_FOUND


def _hardware_ending(state: NodeState, ledger: Ledger, incident: Incident) -> str | None:
    scrapes, judgement, name = state.scrapes, state.judgement, state.node.name
    report = scrapes.received.report if scrapes.received else None
    own = (it for it in (report.faults if report else ()) if _gpu_of(it).is_same(incident.gpu))
    recovery = incident.ending or next((_recovery(it) for it in own if it.recovered), "")
    if incident.fault_id in ledger.closed.get(name, ()):
        return recovery or _RELEASED
    has_agent = state.node.agent or scrapes.by_agent
    if not (report if has_agent else scrapes.page and not scrapes.no_metrics):
        return None
    if recovery:
        return recovery
    if ledger.released.get(name, 0) >= incident.start or any(
        it.code is Code.FAULT_RELEASED and (it.gpu or "") == incident.gpu.uuid
        for it in state.findings
    ):
        return _RELEASED
    if incident.code in CHECKS:
        if _is_unseen(state, incident.gpu):
            return None
        if incident.code in judgement.passed:
            return "the check passes again"
        return None if incident.code in judgement.skipped else NOT_FOUND
    assert state.debounced
    return None if Code.UNDECIDED in state.debounced.shown.problems else NOT_FOUND


def _is_unseen(state: NodeState, gpu: GpuFacts) -> bool:
    """Return whether the GPU has no readings, and no other GPU has taken its slot."""
    on_page = state.scrapes.page.gpus if state.scrapes.page else ()
    seen = {*answering(state), *on_page}
    in_its_slot = {it.uuid for it in gpus_of(state) if it.pci == gpu.pci}
    return bool(gpu.uuid) and seen.isdisjoint({gpu.uuid, *in_its_slot})


def _faults(state: NodeState, now: float, uptime: float) -> Iterator[Incident]:
    received = state.scrapes.received
    report = received.report if received else None
    for tracked in state.node_faults.tracked_faults.values():
        if tracked.acknowledged:
            continue
        fault, start = tracked.fault, min(now, tracked.fault.time)
        is_timed = report is not None and any(it.id == fault.id for it in report.faults)
        if received and is_timed:
            # The node's clock may be wrong, so only the fault's age is taken from it.
            start = now - max(0, uptime - received.received_at + received.report.time - fault.time)
        lines = _kernel_lines(report, fault) if report else ()
        yield Incident(
            state.node.name,
            fault.what,
            FAULT,
            start,
            fault.detail.removeprefix(f"{fault.check}: "),
            _gpu_of(fault),
            fault.xid,
            fault.id,
            detected=now if is_timed else None,
            ending="" if tracked.healthy_since is None else _recovery(fault),
            process=_process(lines, fault),
            kernel_lines=tuple(it.text for it in lines),
        )


def _checks(state: NodeState, now: float) -> Iterator[Incident]:
    kinds = {Severity.FAILED: FAULT, Severity.DEGRADED: DEGRADED}
    for it in state.judgement.found:
        if it.severity in kinds and not it.result.has_fault:
            gpu = GpuFacts(it.gpu or "")
            yield Incident(state.node.name, it.check, kinds[it.severity], now, it.evidence, gpu)


def _findings(state: NodeState, now: float, uptime: float) -> Iterator[Incident]:
    scrapes = state.scrapes
    outages = scrapes.current_outage.values() if scrapes.no_metrics else ()
    began = {(it.symptom.code.value, it.symptom.gpu or ""): it.since for it in scrapes.gpu_failures}
    for it in of_findings(state.node.name, state.findings, now):
        since = began.get((it.code, it.gpu.uuid))
        if outages and it.kind == Kind.MONITORING:
            since = min(outage.since for outage in outages)
        yield it if since is None else replace(it, start=now - max(0, uptime - since), detected=now)


def _serial(text: str) -> str:
    """A card with no serial can give "0" or "N/A", and all such cards would count as one."""
    return text if text.strip("0").isalnum() else ""


def _gpu_of(fault: Fault) -> GpuFacts:
    return GpuFacts(fault.gpu, fault.gpu_name.index, fault.pci, fault.dra_device)


def _recovery(fault: Fault) -> str:
    return f"recovered: {fault.recovery_evidence}"


def _kernel_lines(report: AgentReport, fault: Fault) -> tuple[KernelLine, ...]:
    return tuple(
        it
        for it in report.kernel_lines
        if it.time >= fault.time - _NEAR and (it.pci == fault.pci or not fault.device_key)
    )


def _process(lines: Sequence[KernelLine], fault: Fault) -> str:
    """Return the process that the line of this XID names, or else another line of that time."""
    texts = (it.text for it in lines if it.time <= fault.time + _NEAR)
    found = [it for text in texts if (it := _PROCESS.search(text))]
    if not (first := min(found, key=lambda it: int(it[1]) != fault.xid, default=None)):
        return ""
    return f"{first[3]} (pid {first[2]})" if first[3] else f"with pid {first[2]}"
