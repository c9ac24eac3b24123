"""Log entries that have fields: JSON objects, and the journal's verbose and export forms."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec import Struct

_DECODER = json.JSONDecoder(strict=False)
_OBJECT = re.compile(r'\{(?=\s*+"[^"\n]*+"\s*+:)')
_MOST_TRIES = 8
_MESSAGE_KEYS = {
    "message",
    "msg",
    "log",
    "line",
    "value",
    "values",
    "textpayload",
    "body",
    "stdout",
}
_STREAM = re.compile(rb'"stream"\s*+:\s*+(\{(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+\})')
_STREAM_VALUE = re.compile(r'\[\s*+"\d{10,19}"\s*+,\s*+(?=")')
# A verbose entry starts with its cursor. Exported ones have an empty line between them.
_BOUNDARY = re.compile(r"\n\r?\n|\[s=[0-9a-f]++;i=")
_FIELD = re.compile(r"^[ \t]*+(_TRANSPORT|_HOSTNAME|SYSLOG_FACILITY)=(\S++)", re.MULTILINE)


class JsonEntry(Struct, frozen=True):
    start: int
    end: int
    fields: dict[str, object]
    messages: list[str]


def json_entry(text: str, position: int) -> JsonEntry | None:
    """The innermost object around that position."""
    starts = [found.start() for found in _OBJECT.finditer(text) if found.start() <= position]
    for start in islice(reversed(starts), _MOST_TRIES):
        with suppress(ValueError, RecursionError):
            document, end = _DECODER.raw_decode(text, start)
            if end > position:
                messages = [
                    message
                    for key, value in document.items()
                    if key.lstrip("@_").lower() in _MESSAGE_KEYS
                    for message in _texts(value)
                ]
                return JsonEntry(start, end, dict(_fields(document)), messages)
    return None


def last_stream(data: bytes, end: int) -> bytes | None:
    """The labels of the last stream that begins before `end`, in an answer of Loki."""
    found = _STREAM.match(data, data.rfind(b'"stream"', 0, end))
    return found[1] if found and found.start() < end else None


def stream_entry(text: str, position: int, labels: bytes) -> JsonEntry | None:
    """One line of a stream that is too long to be decoded whole."""
    for found in [*_STREAM_VALUE.finditer(text, 0, position + 1)][-1:]:
        with suppress(ValueError):
            message, end = _DECODER.raw_decode(text, found.end())
            if end > position:
                return JsonEntry(found.start(), end, json.loads(labels), [message])
    return None


def journal_fields(before: str, after: str) -> dict[str, object]:
    """Of the entry between these texts. A field that is given two values has neither."""
    entry = f"{_BOUNDARY.split(before)[-1]}\n{_BOUNDARY.split(after, 1)[0]}"
    fields: dict[str, object] = {}
    for name, value in _FIELD.findall(entry):
        fields[name] = value if fields.get(name, value) == value else "?"
    return fields


def _fields(document: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in document.items():
        yield from _fields(value) if isinstance(value, dict) else [(key, value)]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) and all(isinstance(it, int) for it in value):
        # So journalctl writes a message that is not UTF-8, as with a process name that was cut.
        yield bytes(value).decode(errors="replace")
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
