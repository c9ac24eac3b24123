"""A remedy, taken apart for display."""

import re

_STEP = re.compile(r" (?=\(\d\) )")


def steps(remedy: str) -> list[list[tuple[str, bool]]]:
    """A line for each numbered step. A line is pieces of text, each a command or not."""
    return [
        [(piece, bool(position % 2)) for position, piece in enumerate(line.split("`")) if piece]
        for line in _STEP.split(remedy)
    ]
