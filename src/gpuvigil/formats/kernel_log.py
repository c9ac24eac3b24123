"""Finds the kernel's records about GPUs in a log of any size and any usual form."""

import re
from collections.abc import Iterator

from gpuvigil.core.log_record import Record, Topic
from gpuvigil.formats.driver_messages import (
    GOES_ON,
    NEEDLES,
    NOT_RECOVERED,
    START,
    DriverMessages,
    last_pcie_error_is_fatal,
    unknown_record,
)
from gpuvigil.formats.log_entries import JsonEntry, journal_fields, json_entry
from gpuvigil.formats.log_origin import Origin, Writer, entry_origin, line_origin

_CONTEXT = 16_384
"""How far we look before and after a message."""
_COLOUR = re.compile(rb"\x1b\[[\d;]*+[mK]")
# "NVRM" in the journal's JSON, where a message is a list of bytes.
_MESSAGE_AS_BYTES = re.compile(rb'"MESSAGE" ?: ?\[\s*+78,\s*+86,\s*+82,')
_JSON_TEXT = re.compile(r'"\s*+[:,]\s*+\[?\s*+"|^\s*+"[^"]*+$')
_MESSAGE_FIELD = re.compile(r"\s*+MESSAGE=")
# journalctl indents the later lines of a message as far as the first one's text.
_CONTINUATION = " " * 16


class LogReader:
    """`pasted` is for a log that a person gives us. An agent must not take what people put around
    lines: the journal indents the later lines of any user's message."""

    def __init__(self, pasted: bool = False) -> None:
        self.quoted = 0
        """Lines about a failure that the kernel did not write."""
        self._pasted = pasted
        self._messages = DriverMessages()
        self._buffer = b""
        self._done = 0

    def feed(self, chunk: bytes) -> list[Record]:
        """The end of a pasted log waits for what follows, or for `finish`."""
        data = self._buffer + chunk
        data = _COLOUR.sub(b"", data) if b"\x1b" in data else data
        whole_lines = 0 if self._pasted else data.rfind(b"\n") + 1
        return self._scan(data, max(whole_lines, len(data) - _CONTEXT))

    def finish(self) -> list[Record]:
        return self._scan(self._buffer + b"\n", len(self._buffer) + 1)

    def _scan(self, data: bytes, end: int) -> list[Record]:
        records: list[Record] = []
        for position in sorted(_positions(data, self._done, end)):
            if position >= self._done:
                records += filter(None, self._read_at(data, position))
        dropped = max(0, end - _CONTEXT)
        self._buffer, self._done = data[dropped:], max(self._done, end) - dropped
        return records

    def _read_at(self, data: bytes, position: int) -> Iterator[Record | None]:
        first, last = max(0, position - _CONTEXT), min(len(data), position + _CONTEXT)
        is_not_recovered = data.startswith(NOT_RECOVERED, position)
        if is_not_recovered and not last_pcie_error_is_fatal(data[first:position]):
            return
        start = data.rfind(b"\n", first, position) + 1 or first
        self._done = end = found if (found := data.find(b"\n", position, last)) >= 0 else last
        line = _text(data[start:end])
        as_bytes = _MESSAGE_AS_BYTES.match(data, position)
        if as_bytes or _JSON_TEXT.search(_text(data[start:position])):
            span = (first, last) if self._pasted else (start, end)
            # One character for each byte, so that positions stay as they are.
            text = data[span[0] : span[1]].decode("ascii", "replace")
            if entry := json_entry(text, position - span[0]):
                self._done = span[0] + entry.end
                yield from self._read_json(entry, text[: entry.start].rpartition("\n")[2])
                return
            if as_bytes:
                yield Record(Topic.UNKNOWN, text="a journal entry that is cut short")
        if not (found_start := START.search(line)):
            return
        prefix, message = line[: found_start.start()], line[found_start.start() :]
        origin = self._origin(prefix)
        if self._pasted and (origin.writer is not Writer.KERNEL or prefix.startswith(" ")):
            origin = _in_context(origin, prefix, data[first:start], data[end:last])
        yield self._read(message, origin, is_indented=not prefix.strip())

    def _origin(self, prefix: str) -> Origin:
        if self._pasted or not prefix.startswith("  "):
            return line_origin(prefix, self._pasted)
        return Origin(Writer.UNKNOWN if _MESSAGE_FIELD.match(prefix) else Writer.PROGRAM)

    def _read_json(self, entry: JsonEntry, prefix: str) -> Iterator[Record | None]:
        around = self._origin(prefix)
        lines = [line for text in entry.messages for line in text.splitlines()]
        if not any(map(START.search, lines)):
            yield from (unknown_record(str(value)) for value in entry.fields.values())
        for line in lines:
            if found := START.search(line):
                origin = entry_origin(entry.fields, line_origin(line[: found.start()], False))
                is_quoted = around.writer is Writer.PROGRAM
                yield self._read(line[found.start() :], around if is_quoted else origin)

    def _read(self, message: str, origin: Origin, is_indented: bool = False) -> Record | None:
        may_go_on = is_indented or origin.writer is not Writer.PROGRAM
        goes_on = may_go_on and self._messages.awaits_more and GOES_ON.match(message)
        if goes_on or origin.writer in (Writer.KERNEL, Writer.UNSAID):
            return self._messages.read(message, origin.host)
        if origin.writer is Writer.UNKNOWN:
            return unknown_record(message)
        self.quoted += unknown_record(message) is not None
        return None


def _positions(data: bytes, start: int, end: int) -> Iterator[int]:
    """Nearly all of a log is passed over without being split or decoded."""
    for needle in NEEDLES:
        position = start - 1
        while (position := data.find(needle, position + 1, end + len(needle) - 1)) >= 0:
            yield position
    if data.find(b'"MESSAGE"', 0, _CONTEXT) >= 0:
        found = (it.start() for it in _MESSAGE_AS_BYTES.finditer(data, start))
        yield from (position for position in found if position < end)


def _text(data: bytes) -> str:
    return data.decode(errors="replace").rstrip("\r")


def _in_context(origin: Origin, prefix: str, before: bytes, after: bytes) -> Origin:
    """A line can be a field of a journal entry, or a later line of a service's message."""
    if b"_TRANSPORT=" in before or b"_TRANSPORT=" in after:
        fields = journal_fields(_text(before), _text(after))
        # The export form puts eight bytes of length before a message of several lines.
        is_field = _MESSAGE_FIELD.match(prefix) or "\0" in prefix or not prefix.strip()
        if is_field and fields:
            text = _MESSAGE_FIELD.sub("", prefix, 1).rpartition("\0")[2]
            return entry_origin(fields, line_origin(text.strip(), False))
    if prefix.startswith(_CONTINUATION):
        first_line = next((it for it in reversed(before.split(b"\n")) if it[:4].strip()), b"")
        header, colon, _ = _text(first_line).partition(": ")
        if line_origin(header + colon, True).writer is Writer.PROGRAM:
            return Origin(Writer.PROGRAM)
    return origin
