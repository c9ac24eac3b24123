"""Detects a log that was not really read: it is empty, or has a tool's error message."""

import re

from gpuvigil.core.text import clipped
from gpuvigil.formats.logs.driver_messages import NEEDLES

_SHORT = 2048
# Error messages come at the start or the end, unless the log combines many hosts.
_SEARCHED = 4 << 20
_NO_LINES = re.compile(
    rb"(?:[\s\0]|\xef\xbb\xbf|(?:\S++ )?(?:-- |No journal files).*+|(?:dmesg|journalctl|sudo): .*+"
    rb"|Hint: .*+(?:\n {6}.*+)*+|[\[\]{}])*+"
)
_NO_ENTRIES = re.compile(rb'[^\[]*?"(?:dmesg|events|results?)"\s*+:\s*+\[\s*+\]')
_COMPLAINT = re.compile(
    rb"\n((?:[^\s:]++: )?(?:(?:dmesg|journalctl|z?grep|z?cat|tail|ssh|pdsh@[^\s:]++): "
    rb"|Binary file .* matches).*+)"
)


class UnreadLog:
    def __init__(self) -> None:
        self._head = self._tail = self._complaint = b""
        self._size = 0

    def feed(self, chunk: bytes) -> None:
        self._head += chunk[: _SHORT - len(self._head)]
        if self._size < _SEARCHED:
            self._complaint = self._complaint or _complaint_in(self._tail + chunk)
        self._size += len(chunk)
        self._tail = (self._tail + chunk[-_SHORT:])[-_SHORT:]

    @property
    def reason(self) -> str | None:
        has_no_lines = self._size < _SHORT and _NO_LINES.fullmatch(self._head)
        is_empty = has_no_lines or _NO_ENTRIES.match(self._head)
        if is_empty and not any(it in self._head for it in NEEDLES):
            return "The log is empty. dmesg and journalctl may need root."
        if complaint := self._complaint or _complaint_in(self._tail):
            said = clipped(complaint.decode(errors="replace").strip(), 120)
            return f'A part of the log was not read: "{said}". Run that as root, and grep with -a.'
        return None


def _complaint_in(text: bytes) -> bytes:
    found = _COMPLAINT.search(b"\n" + text)
    return found[1] if found else b""
