"""Parses structured log entries: JSON objects, and the journal's verbose and export forms."""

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
    """Return the innermost JSON object around that position."""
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
    """Return the labels of the last stream that begins before `end`, in a Loki response."""
    found = _STREAM.match(data, data.rfind(b'"stream"', 0, end))
    return found[1] if found and found.start() < end else None


def stream_entry(text: str, position: int, labels: bytes) -> JsonEntry | None:
    """Return one line of a Loki stream that is too long to decode as a whole."""
    for found in [*_STREAM_VALUE.finditer(text, 0, position + 1)][-1:]:
        with suppress(ValueError):
            message, end = _DECODER.raw_decode(text, found.end())
            if end > position:
                return JsonEntry(found.start(), end, json.loads(labels), [message])
    return None


def journal_fields(before: str, after: str) -> dict[str, object]:
    """Return the fields of the entry between these texts. A field with two values becomes "?"."""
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
        # journalctl writes a message that is not UTF-8 as a list of bytes.
        yield bytes(value).decode(errors="replace")
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
