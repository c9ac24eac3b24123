"""Formats `gpuvigil status` as JSON. It is a public format."""

import json

import msgspec

from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.ledger import Actor, Attempt
from gpuvigil.core.model.remediation import Remediation, Step
from gpuvigil.core.model.status import FaultStatus, NodeStatus
from gpuvigil.core.overview import Overview
from gpuvigil.report.history.data import workload_fields
from gpuvigil.report.status import steps_done
from gpuvigil.report.times import Stamps
from gpuvigil.storage.ledger_json import unpack_evidence

_CHECK_KEYS = ("check", "severity", "gpu", "evidence", "remedy")


def status_json(overview: Overview, stamp: Stamps, node: str | None) -> str:
    ledger, watch = overview.ledger, overview.watch
    document = {
        "schema": 1,
        "switched_off": overview.switched_off,
        "watch": watch
        and {
            "time": stamp(watch.time),
            "age_seconds": round(overview.age or 0, 1),
            "stale": overview.is_stale,
            "repair": watch.repair,
            "quarantine": watch.quarantine,
            "remediate": watch.remediate,
            "budgets": msgspec.to_builtins(watch.budgets),
            "findings": msgspec.to_builtins(watch.findings),
            "history_error": watch.history_error or None,
        },
        "nodes": [_node(overview, it) for it in overview.nodes(node)],
        "gpus": {name: it.gpus for name, it in ledger.counts.items() if node in (None, name)},
        "quarantines": [
            {"node": name, "since": stamp(held.since)}
            | _fault(fault)
            | {"needs_release": held.is_recurring(fault)}
            for name, held in sorted(ledger.quarantines.items())
            if node in (None, name)
            for fault in held.faults
        ],
        "marks": {name: list(it) for name, it in overview.marks.items() if node in (None, name)},
        "left_alone": {
            name: it for name, it in overview.left_alone.items() if node in (None, name)
        },
        "remediations": [
            _remediation(it, stamp) for it in ledger.remediations if node in (None, it.node)
        ],
        "attempts": [_attempt(it, stamp) for it in ledger.attempts if node in (None, it.node)],
    }
    return json.dumps(document, indent=2) + "\n"


def _node(overview: Overview, node: NodeStatus) -> dict[str, object]:
    step, command = overview.next_step(node)
    marks = list(overview.marks.get(node.name, ()))
    return {
        "name": node.name,
        "host": node.host or None,
        "state": node.state or None,
        "reason": node.reason or None,
        "findings": msgspec.to_builtins(node.findings),
        "faults": [_fault(it.fault) | _recovery(overview, node, it) for it in node.faults],
        "checks": [{key: getattr(it, key) for key in _CHECK_KEYS} for it in node.checks],
        "checks_skipped": sorted(node.checks_skipped),
        "affected": [
            {"code": it.code, "gpu": it.gpu, "process": it.process or None}
            | workload_fields(it.workloads)
            for it in node.affected
        ],
        "marks": marks,
        "why_no_mark": overview.why_no_mark(node) if node.faults and not marks else None,
        "refusal": node.refusal or None,
        "next_step": step or None,
        "next_command": command,
    }


def _remediation(it: Remediation, stamp: Stamps) -> dict[str, object]:
    is_open = it.is_running or it.step is Step.WAITING
    return {
        "node": it.node,
        "gpu": it.gpu or None,
        "code": it.code,
        "step": it.step,
        "since": stamp(it.since),
        "deadline": stamp(it.deadline) if is_open else None,
        "waits_for": (it.wait.what or None) if is_open else None,
        "detail": it.wait.detail,
        "by": Actor.PERSON if it.by_person else Actor.WATCH,
    }


def _fault(fault: Fault) -> dict[str, object]:
    return {
        "gpu": fault.gpu or None,
        "index": fault.index,
        "pci": fault.pci or None,
        "dra_device": fault.dra_device or None,
        "code": fault.code,
        "xid": fault.xid,
        "check": fault.check or None,
        "detail": fault.detail,
    }


def _recovery(overview: Overview, node: NodeStatus, it: FaultStatus) -> dict[str, object]:
    left = overview.hold_left(it)
    return {
        "quarantined": overview.is_held(node, it),
        "released": it.released,
        "proof": it.fault.recovery_evidence or None,
        "hold_left_seconds": None if left is None else round(left, 1),
    }


def _attempt(attempt: Attempt, stamp: Stamps) -> dict[str, object]:
    return {
        "node": attempt.node,
        "by": attempt.by,
        "code": attempt.code,
        "finding": attempt.finding,
        "started": stamp(attempt.started),
        "ended": None if attempt.ended is None else stamp(attempt.ended),
        "steps": [
            {"component": component.role, "name": component.name, "done": done}
            for component, done in zip(attempt.steps, steps_done(attempt), strict=True)
        ],
        "outcome": attempt.outcome,
        "result": attempt.result or None,
        "evidence": unpack_evidence(attempt.evidence),
    }
