"""The times of the week in which a remediation may begin."""

from datetime import datetime

from msgspec import Struct


class TimeWindow(Struct, frozen=True):
    text: str
    days: frozenset[int]
    """The days on which it opens. Monday is 0."""
    start: int
    end: int
    """Both are minutes after midnight. An end that is not after the start is on the next day."""

    def has(self, time: datetime) -> bool:
        minute, day = 60 * time.hour + time.minute, time.weekday()
        if self.start < self.end:
            return day in self.days and self.start <= minute < self.end
        return (day in self.days and minute >= self.start) or (
            (day - 1) % 7 in self.days and minute < self.end
        )
