"""A list of targets: one a line, each with an optional count of GPUs."""

import re
from collections.abc import Iterator

from msgspec import Struct

from gpuvigil.formats.text import BLANKS, UnreadableError, decode, looks_binary

_COMMENT = re.compile(r"(?:^|\s)#.*")
_SEPARATORS = BLANKS + ",;"
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_COUNT = re.compile(rf"[{_SEPARATORS}][{_QUOTES}]?(?:gpus=)?([0-9]{{1,4}})[{_QUOTES}]?$")
_HEADER = re.compile(r"\W*(?:target|host|hostname|node|url)\W+(?:gpus|count)\W*", re.IGNORECASE)


class Entry(Struct, frozen=True):
    line: int
    target: str
    gpus: int | None


def read_target_list(data: bytes) -> Iterator[Entry]:
    """Raises UnreadableError."""
    text = decode(data)
    if looks_binary(text):
        raise UnreadableError("it is binary data")
    for number, match in enumerate(re.finditer(r"(.*)\n?", text), 1):
        line = _COMMENT.sub("", match[1].strip(BLANKS)).strip(_SEPARATORS)
        if not line or _HEADER.fullmatch(line):
            continue
        count = _COUNT.search(line)
        target = line[: count.start()] if count else line
        yield Entry(number, target.strip(_SEPARATORS + _QUOTES), int(count[1]) if count else None)
