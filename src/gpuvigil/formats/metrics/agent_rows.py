"""Reads the agent's own metrics, such as its faults, from a metrics page."""

import re
from collections.abc import Iterable

from gpuvigil.core.model.agent_report import LONGEST_DETAIL, Fault, Unknown
from gpuvigil.core.model.check_report import CheckResult, PartName
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.scrape import AgentRows
from gpuvigil.core.text import clipped
from gpuvigil.formats.metrics.fields import value_of
from gpuvigil.formats.metrics.rows import Labels

PREFIX = "gpuvigil_agent_"
_MOST_GPUS = 1024
_CODES = {
    code.value: code for code in Code if code.kind is Kind.GPU and code is not Code.CHECK_FAILED
}
_NUMBER = re.compile(r"[0-9]{1,9}")


def read_agent_rows(rows: Iterable[tuple[str, Labels, str]]) -> AgentRows:
    """Each row is a metric's name without the prefix, its labels and its value."""
    sampled_at, expected, faults, unknowns = 0.0, 0, [], []
    indexes, checks = {}, list[CheckResult]()
    for name, labels, text in rows:
        value = value_of(text) or 0.0
        gpu, pci = (labels.get(it, "")[:128] for it in ("UUID", "pci"))
        if name == "last_sample_timestamp_seconds":
            sampled_at = value
        elif name == "gpus_expected":
            expected = min(max(int(value), 0), _MOST_GPUS)
        elif name == "gpu_state" and _NUMBER.fullmatch(labels.get("gpu", "")):
            indexes[pci or gpu] = int(labels["gpu"])
        elif name == "fault" and value:
            code = _CODES.get(labels.get("code", ""), Code.XID)
            xid = int(labels["xid"]) if _NUMBER.fullmatch(labels.get("xid", "")) else None
            detail = f"the agent's page shows a fault, {f'XID {xid}' if xid else code}"
            faults.append(Fault("", code, detail, 0, gpu, pci, xid))
        elif name == "unknown" and value:
            cause = clipped(labels.get("cause", ""))
            detail = clipped(f"the agent's page shows the cause {cause}", LONGEST_DETAIL)
            unknowns.append(Unknown(cause, detail, gpu=gpu, pci=pci))
        elif name == "check" and value and len(checks) < _MOST_GPUS:
            check, severity, label = (
                clipped(labels.get(it, "")) for it in ("check", "severity", "part")
            )
            part = PartName(label, pci or label, gpu)
            has_fault = labels.get("fault") == "true"
            checks.append(
                CheckResult(check, severity, part, "the agent's page shows it", has_fault=has_fault)
            )
    return AgentRows(sampled_at, expected, tuple(faults), tuple(unknowns), indexes, tuple(checks))
