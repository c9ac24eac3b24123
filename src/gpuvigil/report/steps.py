"""Splits a remedy into steps and commands, for display."""

from gpuvigil.core.monitoring.remedies import step_lines


def steps(remedy: str) -> list[list[tuple[str, bool]]]:
    """Return one line for each step. A line is a list of (text, whether it is a command)."""
    return [
        [(piece, bool(position % 2)) for position, piece in enumerate(line.split("`")) if piece]
        for line in step_lines(remedy)
    ]
