"""Finds the kernel's records about GPUs in a log of any size and any common format."""

import re
from collections.abc import Iterator

from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.formats.logs.driver_messages import (
    GOES_ON,
    NEEDLES,
    NOT_AER_AWARE,
    NOT_RECOVERED,
    PCIE_ERROR,
    START,
    DriverMessages,
    last_pcie_error_is_fatal,
    unknown_record,
)
from gpuvigil.formats.logs.entries import (
    JsonEntry,
    journal_fields,
    json_entry,
    last_stream,
    stream_entry,
)
from gpuvigil.formats.logs.origin import Origin, Writer, entry_origin, line_origin

_CONTEXT = 16_384
"""How many bytes we read before and after a message."""
_COLOUR = re.compile(rb"\x1b\[[\d;]*+[mK]")
# "NVRM" in the journal's JSON, where a message is a list of bytes.
_MESSAGE_AS_BYTES = re.compile(rb'"MESSAGE" ?: ?\[\s*+78,\s*+86,\s*+82,')
_JSON_TEXT = re.compile(r'"\s*+[:,]\s*+\[?\s*+"|^\s*+"[^"]*+$')
_MESSAGE_FIELD = re.compile(r"\s*+MESSAGE=")
# journalctl indents the later lines of a message as far as the first one's text.
_CONTINUATION = re.compile(r"(?P<source> *+\d++\t|\S+[:-])? {16}")
_NUMBERED = re.compile(r"^ *+\d++\t|(?<![^:])\d++:$|(?<![^-])\d++-$")
# How rsyslog and older syslogs shorten a run of equal lines.
_REPEATED = re.compile(r"message repeated \d++ times: \[ ?")
_LAST_REPEATED = re.compile(rb"\n[^\n]*? last message repeated \d++ times?\b")


class LogReader:
    """`pasted` is for a log that a person gives us, which may have prefixes from grep or pdsh.

    An agent must not accept such lines, because any user can write them to the journal.
    """

    def __init__(self, pasted: bool = False) -> None:
        self.quoted = 0
        """How many lines about a failure the kernel did not write."""
        self._pasted = pasted
        self._messages = DriverMessages()
        self._buffer = b""
        self._done = 0
        self._stream: bytes | None = None
        """In a Loki response, the labels of the stream that the buffer begins in."""

    def feed(self, chunk: bytes) -> list[Record]:
        """Read a chunk. The end of a pasted log is kept until more follows, or until `finish`."""
        data = self._buffer + chunk
        data = _COLOUR.sub(b"", data) if b"\x1b" in data else data
        whole_lines = 0 if self._pasted else data.rfind(b"\n") + 1
        return self._scan(data, max(whole_lines, len(data) - _CONTEXT))

    def finish(self) -> list[Record]:
        return self._scan(self._buffer + b"\n", len(self._buffer) + 1)

    def _scan(self, data: bytes, end: int) -> list[Record]:
        records: list[Record] = []
        if self._pasted and self._stream is None and data.find(b'"resultType"', 0, 256) >= 0:
            self._stream = b"{}"
        for position in sorted(_positions(data, self._done, end)):
            if position >= self._done:
                records += filter(None, self._read_at(data, position))
        dropped = max(0, end - _CONTEXT)
        self._stream = self._stream and (last_stream(data, dropped) or self._stream)
        self._buffer, self._done = data[dropped:], max(self._done, end) - dropped
        return records

    def _read_at(self, data: bytes, position: int) -> Iterator[Record | None]:
        first, last = max(0, position - _CONTEXT), min(len(data), position + _CONTEXT)
        start = data.rfind(b"\n", first, position) + 1 or first
        self._done = end = found if (found := data.find(b"\n", position, last)) >= 0 else last
        line = _text(data[start:end])
        if data.startswith((NOT_RECOVERED, NOT_AER_AWARE), position):
            host = self._origin(START.split(line, 1)[0]).host
            if not last_pcie_error_is_fatal(_text(data[first:position]), host):
                self._done = position + 1
                return
        as_bytes = _MESSAGE_AS_BYTES.match(data, position)
        if as_bytes or _JSON_TEXT.search(_text(data[start:position])):
            span = (first, last) if self._pasted else (start, end)
            # One character for each byte, so that positions stay as they are.
            text = data[span[0] : span[1]].decode("ascii", "replace")
            entry = json_entry(text, position - span[0])
            around = text[: entry.start].rpartition("\n")[2] if entry else ""
            if not entry and self._stream:
                labels = last_stream(data, position) or self._stream
                entry = stream_entry(text, position - span[0], labels)
            if entry:
                self._done = span[0] + entry.end
                yield from self._read_json(entry, self._origin(around))
                return
            if as_bytes:
                yield Record(Topic.UNKNOWN, text="a journal entry that is cut short")
        if not (found_start := START.search(line)):
            return
        prefix, message = line[: found_start.start()], line[found_start.start() :]
        origin = self._origin(prefix)
        is_indented = prefix.startswith(" ") or _CONTINUATION.match(prefix)
        if self._pasted and (origin.writer is not Writer.KERNEL or is_indented):
            origin = _in_context(origin, prefix, data[first:start], data[end:last])
        yield (record := self._read(message, origin, is_indented=not prefix.strip()))
        if record and record.topic is Topic.INIT_FAILED and _LAST_REPEATED.match(data, end, last):
            yield record

    def _origin(self, prefix: str) -> Origin:
        if self._pasted or not prefix.startswith("  "):
            return line_origin(_REPEATED.sub("", prefix), self._pasted)
        return Origin(Writer.UNKNOWN if _MESSAGE_FIELD.match(prefix) else Writer.PROGRAM)

    def _read_json(self, entry: JsonEntry, around: Origin) -> Iterator[Record | None]:
        lines = [line for text in entry.messages for line in text.splitlines()]
        if not any(map(START.search, lines)):
            yield from (unknown_record(str(value)) for value in entry.fields.values())
        for line in lines:
            if not (found := START.search(line)):
                continue
            prefix = _REPEATED.sub("", line[: found.start()])
            origin = entry_origin(entry.fields, line_origin(prefix, False))
            origin = around if around.writer is Writer.PROGRAM else origin
            # CloudWatch stores a collector's JSON entry as one string.
            if line.startswith("{") and (inner := json_entry(line, found.start())):
                yield from self._read_json(inner, origin)
            else:
                yield self._read(line[found.start() :], origin)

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
    """Find the positions of GPU messages. The rest of the log is not split or decoded."""
    for needle in NEEDLES:
        # The error that NOT_AER_AWARE follows can be before `start`.
        position = -1 if needle is PCIE_ERROR else start - 1
        while (position := data.find(needle, position + 1, end + len(needle) - 1)) >= 0:
            yield position
            if needle is PCIE_ERROR:
                later = re.compile(NOT_AER_AWARE).finditer(data, position, position + _CONTEXT)
                yield from (it.start() for it in later if it.start() < end)
    if data.find(b'"MESSAGE"', 0, _CONTEXT) >= 0:
        found = (it.start() for it in _MESSAGE_AS_BYTES.finditer(data, start))
        yield from (position for position in found if position < end)


def _text(data: bytes) -> str:
    return data.decode(errors="replace").rstrip("\r")


def _in_context(origin: Origin, prefix: str, before: bytes, after: bytes) -> Origin:
    """Correct a line's origin if it is a journal field, or a later line of a service's message."""
    if b"_TRANSPORT=" in before or b"_TRANSPORT=" in after:
        fields = journal_fields(_text(before), _text(after))
        # The export form puts eight bytes of length before a message of several lines.
        is_field = _MESSAGE_FIELD.match(prefix) or "\0" in prefix or not prefix.strip()
        if is_field and fields:
            text = _MESSAGE_FIELD.sub("", prefix, 1).rpartition("\0")[2]
            return entry_origin(fields, line_origin(text.strip(), False))
    if indented := _CONTINUATION.match(prefix):
        source = _NUMBERED.sub("", indented["source"] or "").rstrip(":-")
        earlier = (it for it in reversed(_text(before).split("\n")) if it.startswith(source))
        first_line = next((it for it in earlier if it.strip() and not _CONTINUATION.match(it)), "")
        first_prefix = START.split(first_line.removeprefix(source).lstrip(":- "), 1)[0]
        header, colon, _ = first_prefix.partition(": ")
        if line_origin(header + colon, True).writer is Writer.PROGRAM:
            return Origin(Writer.PROGRAM)
        if indented["source"]:
            # grep may have left out the first line.
            return Origin(Writer.UNKNOWN, origin.host)
    return origin
