"""The sentences that the history's table and its HTML page share."""

import math
from collections.abc import Iterator, Mapping

from gpuvigil.core.history.incident import FAULT, Incident
from gpuvigil.core.history.query import Answer, Delay, Offender
from gpuvigil.core.text import counted, listed, span
from gpuvigil.report.times import Stamps

KIND_NAMES = {
    "gpu": "GPU faults",
    "degraded": "degraded checks",
    "monitoring": "monitoring",
    "sight": "could not be seen",
}


def headline(answer: Answer) -> str:
    question, incidents = answer.question, answer.incidents
    scope = question.node or (f"the pool {question.pool}" if question.pool else "the fleet")
    still_open = sum(it.end is None for it in incidents)
    count = counted(len(incidents), "incident") + (f", {still_open:,} open" if still_open else "")
    return f"{count} on {scope} in the last {span(question.since)}"


def completeness(answer: Answer, stamp: Stamps) -> Iterator[str]:
    """Say from when the history is complete, and what else it lacks."""
    head = answer.history.head
    yield from (f"{it[0].upper()}{it[1:]}." for it in map(_lead, answer.history.problems))
    if not head:
        yield "No watch has recorded a history here, so all of this time is unknown."
        return
    since, faults = stamp(head.complete_since), stamp(head.faults_complete_since)
    more = f", and for GPU faults since {faults}" if faults != since else ""
    yield f"The history is complete since {since}{more}, for the times when a watch ran."
    if not answer.is_recorded:
        yield f"No watch has recorded since {stamp(head.time)}. An open incident may have ended."


def verdict(answer: Answer) -> str:
    """Answer "did hardware kill this workload?"."""
    question = answer.question
    hits = [(it, each) for it in answer.incidents for each in question.workloads_in(it)]
    faults = [each for it, each in hits if it.kind == FAULT]
    if on_gpu := {it.name: None for it in faults if it.on_gpu}:
        return f"Yes: a GPU failed while {listed(on_gpu)} had it."
    if faults:
        names = listed({it.name: None for it in faults})
        if any(it.kind == FAULT and not it.gpu for it, _ in hits):
            return f"Probably: the node of {names} had a fault that concerns all of its GPUs."
        return f"Perhaps: a GPU failed on the node of {names}. It may have been another GPU."
    if hits:
        return f"No fault is recorded for {question.workload}, but its hardware was degraded."
    doubts = []
    if answer.without_workloads:
        doubts.append(
            f"the workloads of {counted(answer.without_workloads, 'incident')} are unknown"
        )
    if unknown := answer.gpu_time.service.get("unknown", 1):
        doubts.append(f"{percent(unknown)} of the GPU time is unknown")
    but = f", but {' and '.join(doubts)}" if doubts else ""
    return f"No recorded incident names {question.workload}{but}."


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    if 0 < share < 0.0001:
        return "<0.01%"
    return f"{math.floor(share * 10_000 + 1e-6) / 100:g}%"


def shares(of: Mapping[str, float]) -> str:
    """Return a text such as "98% in service, 1% out of service, 1% unknown"."""
    parts = (f"{percent(it)} {name.replace('_', ' ')}" for name, it in of.items())
    return ", ".join(parts) or "unknown"


def delay(it: Delay) -> str:
    longest = f", longest {span(it.longest)}" if it.incidents > 1 else ""
    return f"{'median ' if longest else ''}{span(it.median)}{longest}"


def title(incident: Incident) -> str:
    code = incident.code if incident.xid is None else f"{incident.code} {incident.xid}"
    return code if incident.times == 1 else f"{code}, {incident.times:,} times"


def outcome(incident: Incident) -> str:
    if incident.end is None:
        return f"open; {incident.ending}" if incident.ending else "open"
    return f"ended after {span(incident.end - incident.start)}: {incident.ending}"


def details(incident: Incident) -> Iterator[tuple[str, str]]:
    """Yield the facts that only some incidents have, with their labels."""
    if incident.gpu.serial:
        yield "serial", incident.gpu.serial
    if incident.affected:
        yield "affected", incident.affected
    if incident.workloads_error:
        yield "workloads may be missing", incident.workloads_error


def offender(it: Offender, is_gpu: bool) -> str:
    times = f"{it.failures:,} times ({listed(it.codes)})"
    if not is_gpu:
        return f"{it.nodes[0]}: {times}"
    uuid = it.incidents[-1].gpu.uuid
    return (
        f"{f'serial {it.serial} ({uuid})' if it.serial else uuid}: {times}, in {listed(it.nodes)}"
    )


def _lead(problem: str) -> str:
    return problem if problem.startswith("the ") else f"the history is not whole: {problem}"
