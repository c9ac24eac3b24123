"""Reads nvbandwidth's text and its JSON. Its `Passed` only means that a test ran."""

import re
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct, field

from gpuvigil.core.gpu_tests.copies import HOST, Copies, Pair
from gpuvigil.core.gpu_tests.readings import Reading
from gpuvigil.core.gpu_tests.result import Outcome, Result, unfinished
from gpuvigil.core.text import clipped, counted
from gpuvigil.formats.test_tools.errors import error_result

TOOL = "nvbandwidth"
START = r"nvbandwidth Version:|Running \w+_(?:ce|sm|copy)\.\s*$"

_DEVICE = re.compile(r"(?:Device )?(\d{1,4}): ([^(]*)(?:\([^)]*\))?(?:: \((.+)\))?")
_RUNNING = re.compile(r"Running (\w{1,100})\.")
_SPEED = re.compile(r"\d{1,9}(?:\.\d+)?(?:e[+-]?\d{1,2})?", re.ASCII)


class _Case(Struct):
    name: str = ""
    status: str = ""
    title: str = field(name="bandwidth_description", default="")
    matrix: list[list[str | float]] = field(name="bandwidth_matrix", default_factory=list)
    error: str = ""


class _Run(Struct):
    devices: list[str] = field(name="GPU Device list", default_factory=list)
    testcases: list[_Case] = []
    error: str = ""


def read_nvbandwidth_json(document: object, node: str) -> Iterator[Reading]:
    """`document` is the value of the root key. Raises msgspec.ValidationError."""
    return _readings(msgspec.convert(document, _Run), node)


def nvbandwidth_runs(lines: Iterable[str], node: str) -> Iterator[Reading]:
    run: _Run | None = None
    for line in map(str.strip, lines):
        running = _RUNNING.fullmatch(line) if re.match(START, line) else None
        if "nvbandwidth Version:" in line or (running and not run):
            yield from _readings(run, node) if run else ()
            run = _Run()
        if not run:
            continue
        if running:
            run.testcases.append(_Case(running[1], "Running"))
        elif line.startswith(("Waived", "Waiving")):
            run.testcases.append(_Case(status="Waived"))
        elif line.startswith("Device "):
            run.devices.append(line)
        elif run.testcases and run.testcases[-1].status == "Running":
            _add_line(run.testcases[-1], line)
    yield from _readings(run, node) if run else ()


def _add_line(case: _Case, line: str) -> None:
    number, *cells = line.split() or [""]
    if number == "SUM":
        case.status = "Passed"
    elif line.endswith(("(GB/s)", "(ns)")):
        case.title = line
    # The line of the columns' numbers has no decimal point.
    elif number == str(len(case.matrix)) and cells and not cells[0].isdecimal():
        case.matrix.append([*cells])


def _readings(run: _Run, node: str) -> Iterator[Reading]:
    devices = [it for line in run.devices if (it := _DEVICE.match(line))]
    models = {it[1]: it[2].strip() for it in devices}
    node = next((it[3] for it in devices if it[3]), node)
    if run.error or not run.testcases:
        yield error_result(TOOL, node, run.error or "it ran no test")
    if waived := sum(it.status == "Waived" for it in run.testcases):
        why = f"it waived {counted(waived, 'test')} that this node cannot run"
        yield Result(TOOL, node, None, Outcome.SKIPPED, why)
    for case in (it for it in run.testcases if it.status != "Waived"):
        test = f"{TOOL} {clipped(case.name)}"
        if case.error or case.status not in ("Passed", "Running"):
            yield error_result(test, node, case.error or f"its status is {case.status}")
        elif case.status == "Running" or not (speeds := _speeds(case)):
            yield unfinished(test, node, "it has no figures: it failed, or the file is cut off")
        elif "(ns)" in case.title or "latency" in case.name:
            yield Result(test, node, None, Outcome.SKIPPED, "latency is not judged")
        else:
            yield Copies(test, node, speeds, models)


def _speeds(case: _Case) -> dict[Pair, float]:
    is_between_gpus, rows, speeds = "GPU(row)" in case.title, case.matrix, dict[Pair, float]()
    if is_between_gpus and rows:
        # A test of both directions has three matrices in one list. The first is enough.
        rows = rows[: len(rows[0])]
    for row, cells in enumerate(rows):
        for column, cell in enumerate(map(str, cells)):
            # Old versions print 0.00 where there is no peer access.
            if _SPEED.fullmatch(cell) and float(cell):
                # Of several CPU sockets, the nearest counts.
                pair = str(row) if is_between_gpus else HOST, str(column)
                speeds[pair] = max(float(cell), speeds.get(pair, 0))
    return speeds
