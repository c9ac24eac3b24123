"""Formats the results of `gpuvigil test`. The JSON is a public format."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gpuvigil.core.gpu_tests.result import Outcome, Result, Verdict
from gpuvigil.core.text import counted, listed, natural_order
from gpuvigil.formats.text import printable

_MOST_PASSES = 3


def results_json(results: Sequence[Result], verdict: Verdict) -> str:
    rows = [
        {"test": it.test, "node": it.node, "gpu": it.gpu, "result": it.outcome}
        | {"evidence": it.evidence}
        for it in results
    ]
    return json.dumps({"schema": 1, "verdict": verdict, "results": rows}, indent=2) + "\n"


def results_table(results: Sequence[Result], verdict: Verdict) -> str:
    """The failures and the verdict are last, where a terminal leaves them on the screen."""
    rows = [
        row
        for outcome in reversed(Outcome)
        for row in _rows([it for it in results if it.outcome is outcome])
    ]
    widths = [max((len(row[at]) for row in rows), default=0) for at in range(3)]
    lines = [
        "  ".join(
            (*(it.ljust(min(width, 52)) for it, width in zip(row, widths, strict=False)), row[3])
        )
        for row in rows
    ]
    return "".join(f"{printable(it)}\n" for it in (*lines, "", _headline(results, verdict)))


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current step, if standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as shown:
        task = shown.add_task("starting", total=None)
        yield lambda text: shown.update(task, description=text, refresh=True)


def _rows(results: Sequence[Result]) -> Iterator[tuple[str, str, str, str]]:
    """Equal results of a node's GPUs share a row, and so do a node's many passed tests."""
    by_node = defaultdict[str, dict[tuple[str, str], list[Result]]](dict)
    for it in results:
        by_node[it.node].setdefault((it.test, it.evidence), []).append(it)
    for node in sorted(by_node, key=natural_order):
        tests = {test: None for test, _ in by_node[node]}
        if results[0].outcome is Outcome.PASSED and len(by_node) > 1 and len(tests) > _MOST_PASSES:
            yield Outcome.PASSED, node, counted(len(tests), "test"), listed(tests, 2)
            continue
        for (test, evidence), same in by_node[node].items():
            gpus = {it.gpu if "-" in it.gpu else f"GPU {it.gpu}": None for it in same if it.gpu}
            is_short = same[0].outcome is Outcome.PASSED and len(gpus) > 1
            where = counted(len(gpus), "GPU") if is_short else listed(gpus, 8)
            yield same[0].outcome, node, test, f"{where}: {evidence}" if where else evidence


def _headline(results: Sequence[Result], verdict: Verdict) -> str:
    counts = Counter(it.outcome for it in results)
    tally = ", ".join(f"{counts[it]:,} {it}" for it in Outcome if counts[it])
    if verdict is Verdict.FAILED:
        bad = {it.node: None for it in results if it.outcome in (Outcome.FAILED, Outcome.SLOW)}
        return f"{'FAILED' if counts[Outcome.FAILED] else 'SLOW'} on {listed(bad)}: {tally}"
    if verdict is Verdict.PASSED:
        return f"PASSED: {tally}"
    why = "not everything was tested" if counts[Outcome.PASSED] else "nothing was tested"
    return f"UNKNOWN, because {why}: {tally}"
