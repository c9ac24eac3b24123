"""Computes the bar charts of incidents and availability."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from gpuvigil.core.history.availability import GpuTime
from gpuvigil.core.history.query import Answer
from gpuvigil.report.history.words import KIND_NAMES, shares


class Column(Struct, frozen=True):
    start: float
    parts: Mapping[str, float]
    """The height of each part, from 0 to 1, from the bottom up."""
    text: str


class Chart(Struct, frozen=True):
    title: str
    top: str
    legend: Mapping[str, str]
    columns: list[Column]


def charts_of(answer: Answer) -> list[Chart]:
    return [
        _incidents(answer),
        _shares(answer, "GPU time that was monitored", lambda it: it.monitoring),
        _shares(answer, "GPU time in service", lambda it: it.service),
    ]


def _incidents(answer: Answer) -> Chart:
    most = max(1, *(it.incidents.total() for it in answer.periods))
    columns = [
        Column(
            it.start,
            {kind: it.incidents[kind] / most for kind in KIND_NAMES},
            ", ".join(f"{KIND_NAMES.get(kind, kind)}: {n:,}" for kind, n in it.incidents.items())
            or "none recorded",
        )
        for it in answer.periods
    ]
    return Chart("New incidents", f"{most:,}", KIND_NAMES, columns)


def _shares(answer: Answer, title: str, of: Callable[[GpuTime], dict[str, float]]) -> Chart:
    legend = {name: name.replace("_", " ") for name in of(GpuTime(1))}
    columns = [Column(it.start, of(it.gpu_time), shares(of(it.gpu_time))) for it in answer.periods]
    return Chart(title, "100%", legend, columns)
