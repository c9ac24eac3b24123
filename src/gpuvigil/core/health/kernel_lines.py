"""Keeps the latest kernel line of each kind for each GPU, as evidence for the history."""

from collections.abc import Iterator

from gpuvigil.core.model.agent_report import LONGEST_DETAIL, KernelLine
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import clipped

_MOST = 64
_ROUTINE = (Topic.LOADED, Topic.IDENTITY)
# The first line of a burst has the cause, and a flood must not change the report with each line.
_BURST = 60.0


class KernelLines:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, Topic, int], KernelLine] = {}

    def __iter__(self) -> Iterator[KernelLine]:
        return iter(self._lines.values())

    def add(self, record: Record, time: float) -> None:
        key = record.pci, record.topic, record.code
        is_repeat = key in self._lines and time - self._lines[key].time < _BURST
        if record.message and record.topic not in _ROUTINE and not is_repeat:
            self._lines.pop(key, None)
            self._lines[key] = KernelLine(time, record.pci, clipped(record.message, LONGEST_DETAIL))
            if len(self._lines) > _MOST:
                del self._lines[next(iter(self._lines))]
