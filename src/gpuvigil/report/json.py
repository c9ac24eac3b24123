"""Renders the report as JSON. `docs/report.schema.json` describes this public format."""

import json
from collections.abc import Iterator
from datetime import UTC

import msgspec
from msgspec.structs import asdict

from gpuvigil.core.checks.judgement import CheckFinding
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.monitoring.report import NodeReport, Report
from gpuvigil.report.summary import caveat, headline, lacking_fields

SCHEMA = 1


def render_json(report: Report) -> str:
    return "".join(json_pieces(report))


def json_pieces(report: Report) -> Iterator[str]:
    """Yield the document node by node. The whole of a large one would take much memory."""
    document = {
        "schema": SCHEMA,
        "time": f"{report.time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "verdict": report.verdict,
        "headline": "; ".join(filter(None, (headline(report), caveat(report)))),
        "platform": report.platform,
        "detected_by": report.detected_by,
        "not_checked": report.not_checked,
        "gpus": asdict(report.gpus),
        "findings": [_finding(finding) for finding in report.findings],
        "fields_lacking": lacking_fields(report),
        "nodes": [],
    }
    yield _indented(document).removesuffix("]\n}")
    for number, node in enumerate(report.nodes):
        yield f"{',' if number else ''}\n{_indented(_node(node))}".replace("\n", "\n    ")
    yield "\n  ]\n}\n" if report.nodes else "]\n}\n"


def _indented(value: object) -> str:
    # ASCII only, so that no label can send control codes to a terminal.
    return msgspec.json.format(json.dumps(value, ensure_ascii=True), indent=2)


def _node(node: NodeReport) -> dict[str, object]:
    return {
        "name": node.name,
        "state": node.state,
        "reason": node.reason,
        "expected_from": node.expected_from,
        "gpus": asdict(node.gpus),
        "devices": [asdict(device) for device in node.devices],
        "findings": [_finding(finding) for finding in node.findings],
        "checks": [_check(it) for it in node.checks.found],
        "checks_skipped": sorted(node.checks.skipped),
    }


def _check(found: CheckFinding) -> dict[str, object]:
    return {
        "check": found.check,
        "severity": found.severity,
        "gpu": found.gpu,
        "evidence": found.evidence,
        "remedy": found.remedy,
    }


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "code": finding.code,
        "kind": finding.kind,
        "gpu": finding.gpu,
        "evidence": finding.evidence,
        "remedy": finding.remedy,
    }
