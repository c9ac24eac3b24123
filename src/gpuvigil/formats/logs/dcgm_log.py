"""Finds known error messages in the logs of a hostengine and an exporter."""

import re

from gpuvigil.core.monitoring.causes import LogMatch, LogPattern
from gpuvigil.core.text import clipped

_MISMATCH = r"Driver/library version mismatch"
# These are about the logging process itself, so they count only if it runs the hostengine.
_OWN_NVML = (
    r"Cannot load NVML|Failed to initiali[sz]e NVML|Cannot init NVML library"
    r"|nvidia driver modules are not yet loaded"
)
# DCGM's status -56, which the exporter passes on from whichever hostengine it asked.
_ENGINE_NVML = r"NVML doesn't exist on this system"
_STOPPED = r"XID \d+ detected[^\n]{0,80}?Hostengine restart required"
_STARTED_EMPTY = r"Not collecting GPU metrics|Registry built successfully.*collector_count=1\b"


def hostengine_log_match(log: str, whose: str) -> LogMatch | None:
    """Search the log of the process that runs the hostengine."""
    patterns = {
        LogPattern.STOPPED_AFTER_XID: _STOPPED,
        LogPattern.VERSION_MISMATCH: _MISMATCH,
        LogPattern.NO_NVML: f"{_OWN_NVML}|{_ENGINE_NVML}",
        LogPattern.STARTED_EMPTY: _STARTED_EMPTY,
    }
    return _first_match(log, whose, patterns)


def exporter_log_match(log: str, whose: str, same_engine: bool) -> LogMatch | None:
    """Search an exporter's log. `same_engine` means that its hostengine has not restarted since."""
    patterns = {LogPattern.NO_NVML: _ENGINE_NVML} if same_engine else {}
    return _first_match(log, whose, patterns | {LogPattern.STARTED_EMPTY: _STARTED_EMPTY})


def _first_match(log: str, whose: str, patterns: dict[LogPattern, str]) -> LogMatch | None:
    for pattern, regex in patterns.items():
        if match := re.search(f'(?:{regex})[^"\\n]*', log):
            return LogMatch(pattern, f'the log of {whose} says "{clipped(match[0].strip(), 120)}"')
    return None
