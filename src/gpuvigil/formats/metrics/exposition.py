"""Writes Prometheus's text format. Names and the order of labels stay exactly as they are given."""

from collections.abc import Iterable

Pairs = Iterable[tuple[str, object]]


def labels(pairs: Pairs) -> str:
    return ",".join(f'{name}="{_escaped(value)}"' for name, value in pairs)


def number(value: float) -> str:
    """Format a number as dcgm-exporter does."""
    return f"{value:f}" if isinstance(value, float) else f"{value:d}"


def family(name: str, kind: str, about: str, rows: Iterable[tuple[str, float]]) -> str:
    """Render a metric family. A row is labels and a value. With no rows, return ""."""
    lines = [
        f"{name}{{{it}}} {number(value)}\n" if it else f"{name} {number(value)}\n"
        for it, value in rows
    ]
    about = about.replace("\\", r"\\").replace("\n", r"\n")
    return f"# HELP {name} {about}\n# TYPE {name} {kind}\n{''.join(lines)}" if lines else ""


def _escaped(value: object) -> str:
    return str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
