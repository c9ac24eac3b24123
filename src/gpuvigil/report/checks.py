"""Formats `gpuvigil checks`."""

import json
import textwrap
from collections.abc import Iterable, Mapping

from gpuvigil.core.checks.base import Check
from gpuvigil.core.checks.registry import CHECKS, fields_of
from gpuvigil.core.checks.signals import field_of
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring.remedies import step_lines

Severities = Mapping[str, Severity]
"""Those that the policy changes."""


def checks_table(severities: Severities, width: int) -> str:
    rows = [("CHECK", "SEVERITY", "WHEN")]
    rows += [(name, severities.get(name, it.severity), it.when) for name, it in CHECKS.items()]
    lines = []
    for name, severity, when in rows:
        lead = f"{name:19}{severity:10}"
        indent = " " * len(lead)
        lines += textwrap.wrap(when, max(width, 60), initial_indent=lead, subsequent_indent=indent)
    return "\n".join((*lines, "", "`gpuvigil checks CHECK` shows its signals and its fix."))


def one_check(check: Check, severities: Severities) -> str:
    severity = severities.get(check.name, check.severity)
    default = "" if severity is check.severity else f" (by default {check.severity})"
    sections = {
        "It needs one of these fields on an exporter's page:": fields_of(*check.needs),
        "It also uses:": fields_of(*check.uses),
        "Only the agent and the health check read these, from sysfs:": _from_sysfs(check),
        "Fix:": step_lines(_remedy(check)),
    }
    lines = [f"{check.name}: {severity}{default}", f"When: {check.when}"]
    for title, items in sections.items():
        lines += ["", title, *(f"  {it}" for it in items)] if items else []
    return "\n".join(lines)


def checks_json(names: Iterable[str], severities: Severities) -> str:
    checks = [
        {
            "check": check.name,
            "severity": severities.get(check.name, check.severity),
            "default_severity": check.severity,
            "when": check.when,
            "needs": fields_of(*check.needs),
            "uses": fields_of(*check.uses),
            "sysfs": _from_sysfs(check),
            "remedy": _remedy(check),
        }
        for check in (CHECKS[name] for name in names)
    ]
    return json.dumps({"schema": 1, "checks": checks}, indent=2)


def _from_sysfs(check: Check) -> list[str]:
    return [it for it in check.needs if not field_of(it)]


def _remedy(check: Check) -> str:
    return check.remedy(Runbook(), "UUID")
