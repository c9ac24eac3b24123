"""Keeps the recent kernel log events that are reported as notes and are not faults."""

from collections.abc import Hashable, Iterator

from gpuvigil.core.model.agent_report import GpuEvent

NOTE_LIFE = 3600.0
_MOST = 64


class GpuEvents:
    def __init__(self) -> None:
        self._last_seen: dict[Hashable, tuple[GpuEvent, float]] = {}

    def __iter__(self) -> Iterator[GpuEvent]:
        return (gpu_event for gpu_event, _ in self._last_seen.values())

    def renew(self, key: Hashable, now: float) -> bool:
        """Update the time of a known event. Return False if the key is new."""
        if known := self._last_seen.get(key):
            self._last_seen[key] = known[0], now
        return bool(known)

    def add(self, key: Hashable, gpu_event: GpuEvent, now: float) -> None:
        if len(self._last_seen) >= _MOST:
            del self._last_seen[min(self._last_seen, key=lambda it: self._last_seen[it][1])]
        self._last_seen[key] = gpu_event, now

    def expire(self, now: float) -> None:
        self._last_seen = {
            key: it for key, it in self._last_seen.items() if now - it[1] < NOTE_LIFE
        }
