"""Reads the table that a program of nccl-tests prints."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuvigil.core.gpu_tests.collectives import Collective, size_text
from gpuvigil.core.gpu_tests.readings import Reading
from gpuvigil.core.gpu_tests.result import Outcome, Result, unfinished
from gpuvigil.core.text import listed

TOOL = "nccl"
START = r"#\s*(?:nThread\s|size\s+count\s)"

_NAME = re.compile(r"#\s*Collective test starting: (?:\S*/)?(\w{1,64})")
_RANK = re.compile(r"#\s*Rank\s+\d+\s.{0,64}?\bon\s+(\S+)\s+device\s+\d+\s+\[\S*\]\s*(.*)")
_HEADER = re.compile(r"#\s*size\s+count\s.*?\b((?:cpu)?time\s.*)")
_ROW = re.compile(r"\s*(\d{1,15})\s+\d+\s+([a-z]\w*)(?:\s+([a-z]+)\b)?(?:\s+(-1|\d+)\b)?")
_WRONG = re.compile(r"#\s*Out of bounds values\s*:\s*(\d+)")
_TOO_SLOW = re.compile(r"#\s*Avg bus bandwidth\s*:\s*(\S+) FAILED")
_NUMBER = re.compile(r"\d{1,15}(?:\.\d+)?(?:e[+-]?\d{1,2})?|N/A", re.ASCII)
_TIMESTAMP = re.compile(r"\s\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\s*$")
# NCCL writes its log into the middle of a row, and the row goes on in the next line.
_LOG = re.compile(r"(?<!\S)\S{1,300}:\d+:\d+ \[\d+\] |NCCL version \d")


class _Row(Struct, frozen=True):
    size: int
    operation: tuple[str, ...]
    """The type, the reduction and the root."""
    speed: float
    ratio: float
    """The bus bandwidth over the algorithm's. It tells the collectives apart."""
    wrong: tuple[str, ...]


def nccl_runs(lines: Sequence[str], node: str) -> Iterator[Reading]:
    run: list[str] = []
    name, has_started, has_table = "", False, False
    for line in lines:
        is_start, is_header = line.lstrip("# ").startswith("nThread "), bool(_HEADER.search(line))
        if is_start or (is_header and (has_table or not has_started)):
            if has_started:
                yield from _run(run, name, node)
            names = [it[1] for each in run[-8:] if (it := _NAME.search(each))]
            run, name, has_started, has_table = [], "".join(names[-1:]), True, False
        has_table |= is_header
        run.append(line)
    if has_started:
        yield from _run(run, name, node)


def _run(lines: Sequence[str], name: str, node: str) -> Iterator[Reading]:
    test, rows = f"{TOOL} {name}".strip(), [*_rows(lines)]
    ranks = [it for line in lines if (it := _RANK.search(line))]
    nodes = tuple(dict.fromkeys(node if it[1] == "localhost" else it[1] for it in ranks)) or (node,)
    node = ",".join(nodes)
    footer = next((it for line in lines if (it := _WRONG.search(line))), None)
    # Old builds print the largest difference, where a value below 1 is only rounding.
    wrong = [row for row in rows if any(it != "N/A" and float(it) >= 1 for it in row.wrong)]
    if wrong or (footer and footer[1].strip("0")):
        sizes = listed(dict.fromkeys(size_text(it.size) for it in wrong))
        evidence = f"it got wrong values at {sizes}" if wrong else "it got wrong values"
        yield Result(test, node, None, Outcome.FAILED, evidence)
    elif not (footer and rows):
        where = f"after {size_text(rows[-1].size)}" if rows else "with no row"
        yield unfinished(test, node, f"its output ends {where}: it failed, or the file is cut off")
    elif slow := next((it for line in lines if (it := _TOO_SLOW.search(line))), None):
        evidence = f"the average of {slow[1]} GB/s is below NCCL_TESTS_MIN_BW"
        yield Result(test, node, None, Outcome.SLOW, evidence)
    else:
        top = max(rows, key=lambda it: it.size)
        checked = tuple(it != "N/A" for it in top.wrong)
        models = sorted(it[2].strip() for it in ranks)
        factor = _factor(top.ratio, len(ranks) or 2)
        kind = (name, *top.operation, factor, len({*checked}), len(nodes), *models)
        own = (it for it in rows if it.operation[0] == top.operation[0])
        yield Collective(test, nodes, kind, {it.size: it.speed for it in own})
        if not any(checked):
            why = "the values were not checked, although it says OK. Run it with `-c 1`"
            yield Result(f"{test} values", node, None, Outcome.SKIPPED, why)


def _factor(ratio: float, ranks: int) -> float:
    """Return the nearest ratio that a collective has. The printed figures are rounded."""
    share = (ranks - 1) / ranks
    return min((1, share, 2 * share), key=lambda it: abs(it - ratio))


def _rows(lines: Sequence[str]) -> Iterator[_Row]:
    columns: list[str] = []
    begun = ""
    for line in lines:
        if header := _HEADER.search(line):
            columns = [it for it in header[1].split() if it != "timestamp"]
        elif log := _LOG.search(line):
            begun += f" {line[: log.start()]}" if len(begun) < 1000 else ""
        elif line.strip():
            if row := _row(line, columns) or _row(f"{begun} {line}", columns):
                yield row
            begun = ""


def _row(line: str, columns: Sequence[str]) -> _Row | None:
    if "busbw" not in columns or not (head := _ROW.match(line)):
        return None
    words = _TIMESTAMP.sub("", line).split()
    values = words[-len(columns) :]
    if len(words) < 3 + len(columns) or not all(map(_NUMBER.fullmatch, values)):
        return None
    cells = [*zip(columns, values, strict=True)]
    bus, algorithm = (
        max((float(it) for name, it in cells if name == wanted and it != "N/A"), default=0)
        for wanted in ("busbw", "algbw")
    )
    has_root = len(words) - len(columns) > 4
    operation = head[2], head[3] or "none", head[4] or "-1" if has_root else "-1"
    wrong = tuple(it for name, it in cells if name in ("#wrong", "error"))
    return _Row(int(head[1]), operation, bus, bus / (algorithm or 1), wrong)
