"""Parses a list of targets: one on each line, with an optional count of GPUs."""

import re
from collections.abc import Iterator

from msgspec import Struct

from gpuvigil.core.model.labels import Labels
from gpuvigil.formats.text import BLANKS, UnreadableError, decode, looks_binary

_COMMENT = re.compile(r"(?:^|\s)#.*")
_SEPARATORS = BLANKS + ",;"
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
# A spreadsheet writes 8 as 8.0, or as 8,00 in some languages.
_COUNT = re.compile(
    rf"[{_SEPARATORS}][{_QUOTES}]?(?:gpus=)?([0-9]{{1,6}})(?:[.,]0++)?[{_QUOTES}]?$"
)
_TARGET_TITLE = (
    r"(?:(?:gpu|internal|external|private|public|dns)[ _-]?)?"
    r"(?:(?:target|host|node|server|machine|computer|instance|exporter|endpoint)s?"
    r"(?:[ _-]?(?:names?|list|address|ip|id))?|names?|urls?|fqdn|address(?:es)?"
    r"|ips?(?:[ _-]?address(?:es)?)?)"
)
# This could be a column title, but treat it as a host: nobody would notice a skipped host.
_LIKELY_HOST = re.compile(r"[a-z]++-(?:node|host|server|machine|gpu)")
_COUNT_TITLE = r"(?:(?:expected|num|number|no|n|of|gpus?|count|per|node|host)\W*+_?){1,4}"
_HEADER = re.compile(rf"\W*+{_TARGET_TITLE}(?P<count>\W++{_COUNT_TITLE})?\W*+", re.IGNORECASE)
_TOTAL = re.compile(r"(?:(?:grand |sub-?)?totals?|sum|all)(?: gpus)?:?", re.IGNORECASE)


class Entry(Struct, frozen=True):
    """One target of a list. Only a list with labels has the fields after `gpus`, and no line."""

    line: int
    target: str
    gpus: int | None
    name: str = ""
    labels: Labels = ()
    scheme: str = ""
    port: int | None = None
    path: str = ""


def read_target_list(data: bytes) -> Iterator[Entry]:
    """Yield the targets, without a header or rows of totals. Raises UnreadableError."""
    text = decode(data)
    if looks_binary(text):
        raise UnreadableError("it is binary data")
    is_first, total = True, 0
    for number, match in enumerate(re.finditer(r"(.*)\n?", text), 1):
        if not (line := _COMMENT.sub("", match[1].strip(BLANKS)).strip(_SEPARATORS)):
            continue
        # Further down, one word such as `server` is a host's name.
        header = None if _LIKELY_HOST.fullmatch(line) else _HEADER.fullmatch(line)
        is_header = header and (
            is_first or (header["count"] and header["count"][0] in _SEPARATORS + _QUOTES)
        )
        is_first = False
        count = _COUNT.search(line)
        target = (line[: count.start()] if count else line).strip(_SEPARATORS + _QUOTES)
        if target.isdecimal() and target != str(total):
            raise UnreadableError(f"line {number} has a number in place of a host")
        if not (is_header or _TOTAL.fullmatch(target) or target.isdecimal()):
            yield Entry(number, target, gpus := int(count[1]) if count else None)
            total += gpus or 0
