"""Renders the report for a terminal: the verdict, the findings, then the healthy nodes."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import click

from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.model.inventory import State
from gpuvigil.core.monitoring.report import Report, Verdict
from gpuvigil.core.text import counted, listed
from gpuvigil.formats.text import printable
from gpuvigil.report import summary
from gpuvigil.report.steps import steps

_VERDICT_COLOURS = {Verdict.OK: "green", Verdict.FAILING: "red", Verdict.UNKNOWN: "yellow"}
_KIND_COLOURS: dict[str, str] = {
    Kind.GPU: "magenta",
    Kind.MONITORING: "red",
    Kind.SIGHT: "yellow",
    Severity.DEGRADED: "yellow",
}
_MOST_ROWS = 10
_MOST_REMEDIES = 3
_MOST_NAMES = 8
_NAME_COLUMN = 28


def render_table(report: Report, width: int = 100, colour: bool = False) -> str:
    text = "\n".join(_lines(report, width)) + "\n"
    return text if colour else click.unstyle(text)


def _lines(report: Report, width: int) -> Iterator[str]:
    verdict = click.style(report.verdict.upper(), fg=_VERDICT_COLOURS[report.verdict], bold=True)
    caveat = summary.caveat(report)
    headline = click.style(summary.headline(report), bold=True)
    yield f"{verdict}  {headline}" + (f" ({caveat})" if caveat else "")
    yield from _wrap(_words(f"{summary.node_counts(report)}. From {report.detected_by}."), width)
    sources = Counter(node.expected_from for node in report.nodes if node.expected_from)
    if sources:
        told = [f"{source} ({counted(nodes, 'node')})" for source, nodes in sources.most_common()]
        yield from _wrap(_words(f"Counts from {listed(told)}."), width)

    for group in summary.groups(report):
        yield ""
        yield from _group(group, width)
    if absences := summary.unavailable_nodes(report):
        yield ""
        yield click.style("not covered", bold=True)
        yield from _rows(absences, width)
    yield from _skipped(report, width)
    if healthy := [
        it.name for it in report.nodes if it.state is State.OK and not it.checks.degraded
    ]:
        yield ""
        label = click.style("ok", fg="green", bold=True) + "  "
        yield from _wrap(_words(listed(healthy, _MOST_NAMES)), width, label)


def _skipped(report: Report, width: int) -> Iterator[str]:
    if not (skipped := summary.skipped_checks(report)):
        return
    yield ""
    yield click.style("checks not judged", bold=True)
    for nodes, names in islice(skipped.items(), _MOST_ROWS):
        yield from _wrap(_words(", ".join(names)), width, f"  on {nodes}: ")
    if lacking := summary.lacking_fields(report):
        fields = listed([*dict.fromkeys(it[0] for it in lacking.values())], 2)
        advice = (
            f"For {counted(len(lacking), 'check')}, the exporter's page lacks {fields}. For a "
            "counters file with all fields, run `gpuvigil checks --counters VERSION` with your "
            "version of DCGM."
        )
        yield from _wrap(_step_words(steps(advice)[0]), width, "  ")


def _group(group: summary.Group, width: int) -> Iterator[str]:
    code = click.style(group.code, fg=_KIND_COLOURS.get(group.kind), bold=True)
    yield f"{code}  {click.style(f'{group.kind}, {group.scope}', dim=True)}"
    yield from _rows(group.evidence, width)
    for remedy, names in islice(group.remedies.items(), _MOST_REMEDIES):
        label = "  Do: "
        if len(group.remedies) > 1:
            yield printable(f"  For {listed(names, 2)}:")
        for step in steps(remedy):
            yield from _wrap(_step_words(step), width, label)
            label = " " * len(label)
    if len(group.remedies) > _MOST_REMEDIES:
        yield "  For the other nodes' commands, use --format html or json."


def _rows(names_by_text: dict[str, list[str]], width: int) -> Iterator[str]:
    rows = [
        (printable(listed(names, _MOST_NAMES)), text)
        for text, names in islice(names_by_text.items(), _MOST_ROWS)
    ]
    column = max((len(names) for names, _ in rows if len(names) <= _NAME_COLUMN), default=2)
    for names, text in rows:
        if len(names) > column:
            yield from _wrap(names.split(" "), width, "  ")
        yield from _wrap(
            _words(text), width, f"  {names if len(names) <= column else '':{column}}  "
        )
    if len(names_by_text) > _MOST_ROWS:
        yield f"  and {len(names_by_text) - _MOST_ROWS:,} more: see --format html or json"


def _words(text: str) -> list[str]:
    return printable(text).split(" ")


def _step_words(step: list[tuple[str, bool]]) -> list[str]:
    """Split a step into words. A command is one word, so that it stays on one line."""
    words = [""]
    for text, is_command in step:
        first, *rest = (
            [click.style(f"`{printable(text)}`", fg="cyan")] if is_command else _words(text)
        )
        words[-1] += first
        words += rest
    return words


def _wrap(words: list[str], width: int, label: str = "") -> Iterator[str]:
    """Wrap words. textwrap would count colour codes as text, and split commands."""
    indent = " " * len(click.unstyle(label))
    line, length = label + words[0], len(indent) + len(click.unstyle(words[0]))
    for word in words[1:]:
        size = len(click.unstyle(word))
        if length + 1 + size > width:
            yield line
            line, length = indent + word, len(indent) + size
        else:
            line, length = f"{line} {word}", length + 1 + size
    yield line
