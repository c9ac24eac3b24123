"""Parses a time window such as `Mon-Fri 22:00-06:00`."""

import re

from gpuvigil.core.model.time_window import TimeWindow
from gpuvigil.core.text import clipped

_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY, _TIME = f"(?:{'|'.join(_DAYS)})", r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
_RANGE = rf"{_DAY}(?:-{_DAY})?"
_WINDOW = re.compile(rf"({_RANGE}(?:,{_RANGE})*)?(?:{_TIME}-{_TIME})?", re.ASCII)


def read_window(text: str) -> TimeWindow:
    """Raises ValueError."""
    match = _WINDOW.fullmatch("".join(text.lower().split()))
    if not (match and match[0]):
        raise ValueError(
            f"`windows` has {clipped(text, 40)!r}: give days, times or both, as in Mon-Fri "
            "22:00-06:00"
        )
    days = set[int]()
    for part in (match[1] or "mon-sun").split(","):
        first, last = _DAYS.index(part[:3]), _DAYS.index(part[-3:])
        days |= {(first + it) % 7 for it in range((last - first) % 7 + 1)}
    start, end = (60 * int(match[at] or 0) + int(match[at + 1] or 0) for at in (2, 4))
    return TimeWindow(text, frozenset(days), start, end)
