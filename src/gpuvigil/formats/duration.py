"""Parses durations such as 500ms, 30s and 1m30s."""

import re

from gpuvigil.core.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d{1,9}(?:\.\d+)?|\.\d+) ?(ms|s|m|h|d) ?", re.ASCII)


def parse_duration(text: str) -> float:
    """Return seconds. A bare number is refused, because dcgm-exporter reads it as milliseconds."""
    text = text.strip()
    if text == "0":
        return 0.0
    if not text or _PART.sub("", text):
        raise InputError(f"{text!r} is not a duration: give a unit, as in 500ms, 30s, 5m or 1h")
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))
