"""Parses dcgm-exporter's counters file, also as editors and spreadsheets save it."""

import csv
import re
from collections.abc import Iterator

from msgspec import Struct

from gpuvigil.core.text import clipped
from gpuvigil.formats.metrics.fields import field_of
from gpuvigil.formats.tables import packaged_text
from gpuvigil.formats.text import BLANKS, UnreadableError

CHECK_COUNTERS = "check_counters.csv"
TYPES = ("gauge", "counter", "label", "untyped")
# Old exporters take these and then serve a single number, which no such type allows.
_MISNAMED_TYPES = ("histogram", "summary")
_NAME = re.compile(r"dcgm_\w+", re.ASCII | re.IGNORECASE)
_DELIMITER = re.compile(r"dcgm_\w+[\"']?\s*([,;\t|])[\s\"']*[a-z]", re.IGNORECASE)
_COMMENT = re.compile(r"[\s\ufeff\"]*#")
_SWALLOWED_ROW = re.compile(r"\n\W*dcgm_", re.IGNORECASE)


class Counter(Struct, frozen=True):
    name: str
    """The name as the file spells it. It is served under this name."""
    field: str
    type: str
    help: str


def read_counters(text: str) -> tuple[list[Counter], list[str]]:
    """Return the counters, and a warning for each skipped row. Raises UnreadableError."""
    counters: dict[str, Counter] = {}
    warnings = []
    for line, cells, delimiter in _rows(text):
        name, kind, *about = (*cells, "", "")
        name, kind = name.strip(BLANKS + "'"), kind.strip(BLANKS + "'").lower()
        about_it = f"{delimiter} ".join(filter(None, about))
        if _SWALLOWED_ROW.search(delimiter.join(cells)):
            raise UnreadableError(f"line {line} has a quote that is not closed")
        if not _NAME.fullmatch(name):
            if kind in TYPES or re.match(r"dcgm_(fi|exp)_", name, re.IGNORECASE):
                raise UnreadableError(f'line {line}: "{clipped(name)}" is not a field name')
            warnings.append(f'line {line} names no field: "{clipped(name, 40)}"')
        elif kind not in (*TYPES, *_MISNAMED_TYPES):
            raise UnreadableError(
                f'line {line}: the type of {name} is "{clipped(kind, 40)}", '
                "and not gauge, counter or label"
            )
        elif name in counters:
            warnings.append(f"line {line} repeats {name}")
        else:
            field, kind = field_of(name) or name.upper(), kind if kind in TYPES else "untyped"
            counters[name] = Counter(name, field, kind, " ".join(about_it.split()))
    if all(counter.type == "label" for counter in counters.values()):
        raise UnreadableError("it names no metric: each row is a field, a type and a help text")
    return list(counters.values()), warnings


def counters_for_checks(dcgm: tuple[int, ...]) -> str:
    """Return a counters file with the default fields, and the checks' fields that this DCGM has."""
    text, *sections = re.split(r"(?=\n# From DCGM )", packaged_text(CHECK_COUNTERS))
    for section in sections:
        since = section.split()[3].rstrip(":")
        text += section if tuple(map(int, since.split("."))) <= dcgm else ""
    return f"{packaged_text('default_counters.csv')}\n{text}"


def _rows(text: str) -> Iterator[tuple[int, list[str], str]]:
    # Remove comments first, so that a quote in one does not open a cell.
    lines = ["" if _COMMENT.match(line) else line.rstrip("\r") for line in text.split("\n")]
    found = next(filter(None, map(_DELIMITER.search, lines)), None)
    delimiter = found[1] if found else ","
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    first = 1
    try:
        for cells in reader:
            if filled := [cell for cell in cells if cell.strip(BLANKS)]:
                yield first, cells[cells.index(filled[0]) :], delimiter
            first = reader.line_num + 1
    except csv.Error as error:
        raise UnreadableError(f"line {first}: {error}") from None
