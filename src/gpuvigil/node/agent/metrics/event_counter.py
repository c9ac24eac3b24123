"""Counts XIDs and clock events, in total and in a moving time window."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

CLOCK_EVENTS = (
    "gpu_idle",
    "clocks_setting",
    "power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal",
    "hw_thermal",
    "hw_power_brake",
    "display_clocks",
)
"""In the order of their bits in NVML's mask."""
_STEPS = 60
_BURST_GAP = 2.0
_MOST_KEYS = 256


class EventCounter(Generic[Key]):
    """The events of one GPU.

    The window moves in steps, so memory does not grow with their number.
    """

    def __init__(self, window: float) -> None:
        self._window = window
        self._burst = defaultdict[Key, Counter[str]](Counter)
        self._added_at = 0.0
        self._recent = deque[tuple[float, Counter[Key]]]()
        self.total = Counter[Key]()

    def add(self, key: Key, now: float, source: str = "") -> None:
        """Count an event. If two sources report it at about the same time, it counts once."""
        if key not in self.total and len(self.total) >= _MOST_KEYS:
            return
        if now - self._added_at > _BURST_GAP:
            self._burst.clear()
        self._added_at = now
        told = self._burst[key]
        told[source] += 1
        if any(count >= told[source] for other, count in told.items() if other != source):
            return
        self.total[key] += 1
        self._expire(now)
        if not self._recent or now - self._recent[-1][0] > self._window / _STEPS:
            self._recent.append((now, Counter()))
        step = self._recent[-1][1]
        step[key] = step.pop(key, 0) + 1

    def in_window(self, now: float) -> Counter[Key]:
        """Return the counts in the window, in the order in which each was last seen."""
        self._expire(now)
        found = Counter[Key]()
        for _, step in self._recent:
            for key, count in step.items():
                found[key] = found.pop(key, 0) + count
        return found

    def _expire(self, now: float) -> None:
        while self._recent and now - self._recent[0][0] > self._window:
            self._recent.popleft()
