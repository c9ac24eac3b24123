"""Parses one row of a metrics page: `name{label="value"} 1`."""

import re
from functools import lru_cache

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*+"
_NUMBER = r"[-+]?(?:[\d.]++(?:[eE][-+]?\d++)?|(?i:nan|inf))"
_HEAD = re.compile(rf"({_NAME})[ \t]*+(\{{)?")
_UNLABELLED_VALUE = re.compile(rf"[ \t]++({_NUMBER})(?:[ \t]++{_NUMBER})?(?:[ \t]++#.*)?")
_LABEL = re.compile(r'\s*+([\w.]++)\s*+=\s*+"([^"\\]*+(?:\\.[^"\\]*+)*+)"\s*+(?:,|(?=\}))')
_CLOSE = re.compile(r"\s*+\}\s*+(\S++)")
_PLAIN_SKELETON = re.compile(r'[a-zA-Z]\w*+="(?:, ?[a-zA-Z]\w*+=")*+', re.ASCII)
_LONGEST_PLAIN = 16_384
_NEXT_UNESCAPED_LABEL = re.compile(r'"\s*+,\s*+([\w.]++)="')
_ESCAPE = re.compile(r'\\([\\"n])')

Labels = dict[str, str]


def name_of(line: str) -> str:
    head = _HEAD.match(line)
    return head[1] if head else ""


def read_row(line: str) -> tuple[Labels, str] | None:
    """Return a row's labels and the text of its value, or None if the line is not a row."""
    head = _HEAD.match(line)
    if not head:
        return None
    if not head[2]:
        value = _UNLABELLED_VALUE.fullmatch(line, head.end(1))
        return ({}, value[1]) if value else None
    return _read_escaped(line, head.end()) or _read_unescaped(line, head.end())


def plain_labels(text: str) -> Labels | None:
    """Parse the text between the braces quickly. None if it does not have the usual form."""
    if "\\" in text or "\n" in text or len(text) > _LONGEST_PLAIN:
        return None
    parts = text.split('"')
    names = _label_names('"'.join(parts[::2])) if len(parts) % 2 else None
    return dict(zip(names, parts[1::2])) if names else None  # noqa: B905


@lru_cache(maxsize=256)
def _label_names(skeleton: str) -> list[str] | None:
    """Return the names in a text such as `gpu=",UUID="`, which nearly all rows share."""
    names = re.findall(r"\w+", skeleton)
    plain = _PLAIN_SKELETON.fullmatch(skeleton) and len(set(names)) == len(names)
    return names if plain else None


def _read_escaped(line: str, position: int) -> tuple[Labels, str] | None:
    labels: Labels = {}
    while label := _LABEL.match(line, position):
        labels.setdefault(label[1], _ESCAPE.sub(_unescape, label[2]))
        position = label.end()
    close = _CLOSE.match(line, position)
    # If another closing quote and brace follow, the first were part of a label's value.
    if not close or '"}' in line[close.start(1) :].partition(" # {")[0]:
        return None
    return labels, close[1]


def _unescape(escape: re.Match[str]) -> str:
    return "\n" if escape[1] == "n" else escape[1]


def _read_unescaped(line: str, position: int) -> tuple[Labels, str] | None:
    """Parse a row with unescaped quotes or backslashes, as exporters up to 4.8.2 write them."""
    text, _, rest = line[position:].rpartition('"}')
    before, *pairs = _NEXT_UNESCAPED_LABEL.split('",' + text)
    if before or not rest.strip():
        return None
    return dict(zip(pairs[-2::-2], pairs[::-2], strict=True)), rest.split(maxsplit=1)[0]
