"""Splits a remedy into steps and commands, for display."""

import re

_STEP = re.compile(r" (?=\(\d\) )")


def steps(remedy: str) -> list[list[tuple[str, bool]]]:
    """Return one line for each step. A line is a list of (text, whether it is a command)."""
    return [
        [(piece, bool(position % 2)) for position, piece in enumerate(line.split("`")) if piece]
        for line in _STEP.split(remedy)
    ]
