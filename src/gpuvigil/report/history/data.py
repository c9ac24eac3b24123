"""Formats the history as JSON and as CSV. Both are public formats."""

import csv
import io
import json
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict

from gpuvigil.core.history.availability import GpuTime
from gpuvigil.core.history.incident import Incident, Workload
from gpuvigil.core.history.query import Answer, Offender
from gpuvigil.formats.text import printable
from gpuvigil.report.history.words import verdict
from gpuvigil.report.times import Stamps

_COLUMNS = (
    *("start", "end", "node", "pool", "code", "kind", "xid", "gpu", "index", "serial", "pci"),
    *("model", "times", "ending", "evidence", "workloads", "workloads_on_gpu", "process"),
    *("actions", "kernel_lines", "complete_since"),
)
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def history_json(answer: Answer, stamp: Stamps) -> str:
    head = answer.history.head
    document = {
        "schema": 1,
        "since": stamp(answer.start),
        "until": stamp(answer.end),
        "complete_since": head and stamp(head.complete_since),
        "faults_complete_since": head and stamp(head.faults_complete_since),
        "recording": answer.is_recorded,
        "problems": answer.history.problems,
        "redacted": answer.history.is_redacted,
        "verdict": verdict(answer) if answer.question.workload else None,
        "availability": _gpu_time(answer.gpu_time),
        "pools": {name: _gpu_time(it) for name, it in answer.pools.items() if name},
        "time_to_detect": {kind: asdict(it) for kind, it in answer.time_to_detect.items()},
        "time_to_return": {kind: asdict(it) for kind, it in answer.time_to_return.items()},
        "repeat_gpus": [
            {"serial": it.serial or None, "gpu": it.incidents[-1].gpu.uuid, "nodes": it.nodes}
            | _offender(it)
            for it in answer.gpus
        ],
        "repeat_nodes": [{"node": it.nodes[0]} | _offender(it) for it in answer.nodes],
        "incidents": [_incident(it, stamp) for it in answer.incidents],
    }
    # With an indent, the standard library is ten times slower.
    return msgspec.json.format(json.dumps(document)) + "\n"


def history_csv(answer: Answer, stamp: Stamps) -> str:
    head, text = answer.history.head, io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(_COLUMNS)
    complete = {"complete_since": head and stamp(head.complete_since)}
    for it in answer.incidents:
        row = _incident(it, stamp) | complete | {"actions": [each.action for each in it.actions]}
        writer.writerow([_cell(row[column]) for column in _COLUMNS])
    return text.getvalue()


def workload_fields(workloads: Iterable[Workload]) -> dict[str, Any]:
    return {
        "workloads": [it.name for it in workloads],
        "workloads_on_gpu": [it.name for it in workloads if it.on_gpu],
    }


def _incident(it: Incident, stamp: Stamps) -> dict[str, Any]:
    gpu = it.gpu
    return {
        "node": it.node or None,
        "pool": it.pool or None,
        "gpu": gpu.uuid or None,
        "index": gpu.index or None,
        "serial": gpu.serial or None,
        "pci": gpu.pci or None,
        "model": gpu.model or None,
        "code": it.code,
        "kind": it.kind,
        "xid": it.xid,
        "start": stamp(it.start),
        "detected": None if it.detected is None else stamp(it.detected),
        "end": None if it.end is None else stamp(it.end),
        "ending": None if it.end is None else it.ending,
        "times": it.times,
        "evidence": it.evidence,
        **workload_fields(it.workloads or ()),
        "workloads_known": it.workloads is not None and not it.workloads_error,
        "process": it.process or None,
        "kernel_lines": it.kernel_lines,
        "actions": [asdict(each) | {"time": stamp(each.time)} for each in it.actions],
    }


def _gpu_time(it: GpuTime) -> dict[str, object]:
    return {"gpu_seconds": round(it.total, 3), "monitoring": it.monitoring, "service": it.service}


def _offender(it: Offender) -> dict[str, Any]:
    return {"failures": it.failures, "codes": it.codes}


def _cell(value: Any) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    if not value:
        return "" if value != 0 else "0"
    text = printable(" | ".join(value) if isinstance(value, list | tuple) else str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
