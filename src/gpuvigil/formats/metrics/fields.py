"""DCGM's field names in all its versions, and the special values that mean "no value"."""

import math
import re
import sys
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from gpuvigil.formats.tables import packaged_rows, packaged_text

# DCGM 4.6 renamed many fields, and the 1.x exporter had names of its own.
_ALIASES = {row["alias"].upper(): row["field"] for row in packaged_rows("field_aliases.csv")}

# Exact values, not thresholds: a real energy counter grows past all of these.
_SENTINELS = frozenset(
    [first + offset for first in (2**31 - 16, 2**47) for offset in range(4)] + [2**32 - 1]
)
# As floats, the int64 sentinels all round to 2**63.
_INT64_SENTINEL = 9.2233e18
_LONGEST_NAME = 128
_NUMBER_ON_A_LATER_LINE = re.compile(r"\n[ \t\r]*+[-0-9]")
_NUMBERS = msgspec.json.Decoder(list[float])


def usual_names() -> list[str]:
    """Return the default fields under each name that they have had, and all renamed fields."""
    lines = packaged_text("default_counters.csv").splitlines()
    defaults = [it.partition(",")[0] for it in lines if it.startswith("DCGM_FI_")]
    aliases = [row["alias"] for row in packaged_rows("field_aliases.csv")]
    return [*defaults, *map(str.lower, defaults), *aliases]


def all_names() -> set[str]:
    """Return the names of all fields of DCGM and dcgm-exporter. It reads a long file."""
    return set(packaged_text("dcgm_field_names.txt").split())


def field_of(metric: str) -> str | None:
    """Return the default name of a metric's DCGM field, or None if it is not a DCGM field."""
    return _field_of(metric) if len(metric) <= _LONGEST_NAME else None


@lru_cache(maxsize=4096)
def _field_of(metric: str) -> str | None:
    if not (metric.isascii() and metric.isidentifier()):
        return None
    name = metric.upper()
    if name in _ALIASES:
        return _ALIASES[name]
    # OpenMetrics adds these two suffixes to counters.
    if metric.endswith("_total"):
        return field_of(metric.removesuffix("_total"))
    if metric.endswith("_created") or not name.startswith("DCGM_"):
        return None
    # The exporter computes DCGM_EXP_* itself, and serves them even when DCGM gives nothing.
    return None if name.startswith("DCGM_EXP_") else sys.intern(name)


def value_of(text: str) -> float | None:
    """Parse a value. Return None for a sentinel, NaN or anything else that is not a reading."""
    try:
        value = float(text)
    except ValueError:
        return None
    return None if is_blank(value) else value


def is_blank(value: float) -> bool:
    return value in _SENTINELS or value >= _INT64_SENTINEL or not math.isfinite(value)


def numbers_of(texts: list[str]) -> list[float] | None:
    """Parse many numbers at once, as JSON, which is faster. None unless all are finite numbers."""
    array = f"[{','.join(texts)}]"
    if _NUMBER_ON_A_LATER_LINE.search(array):
        return None
    try:
        numbers = _NUMBERS.decode(array)
    except msgspec.DecodeError:
        return None
    return numbers if len(numbers) == len(texts) else None


def plain_numbers(lines: Sequence[bytes]) -> list[float] | None:
    """Like `numbers_of`, for whole lines that have nothing but a number."""
    array = b"[%b]" % b",".join(lines)
    if b"\r" in array or b"\t" in array or b" " in array:
        return None
    try:
        numbers = _NUMBERS.decode(array)
    except msgspec.DecodeError:
        return None
    return numbers if len(numbers) == len(lines) else None


def may_have_blanks(numbers: list[float]) -> bool:
    """Test quickly for blank values. It can give a wrong True, but never a wrong False."""
    return math.hypot(*numbers) >= _INT64_SENTINEL or not _SENTINELS.isdisjoint(numbers)
