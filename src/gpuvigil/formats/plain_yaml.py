"""Parses a YAML settings file into text values, and keeps the line of each one.

A YAML loader would read `063` as 51 and `off` as false, and keep only the last of two equal keys.
"""

import yaml

from gpuvigil.core.text import clipped
from gpuvigil.formats.text import UnreadableError

_MOST_DEPTH = 16
_VALUES_PER_KIB = 200
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"

Lines = dict[str, int]
"""The line of each value, by a path such as `pools[0].name`."""


def read_plain_yaml(text: str, most_kib: int, keep_empty_in: str = "") -> tuple[object, Lines]:
    """Return dicts, lists and strings. Raises UnreadableError.

    A key with no value is left out. Under the key `keep_empty_in`, its value is "".
    """
    if len(text) > most_kib << 10:
        raise UnreadableError(f"it is larger than the limit of {most_kib:,} KiB")
    try:
        # Text that is pasted from a web page has no-break spaces.
        root = yaml.compose(text.replace("\xa0", " ").rstrip("\x1a\r\n"), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UnreadableError(f"line {line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise UnreadableError("it is not YAML text, or is nested too deeply") from None
    reader = _Reader(_VALUES_PER_KIB * most_kib, keep_empty_in)
    return ({} if root is None or root.tag == _NULL else reader.value(root, "", 0)), reader.lines


class _Reader:
    def __init__(self, most_values: int, keep_empty_in: str) -> None:
        self._keep_empty_in = keep_empty_in
        self.lines: Lines = {}
        self._values, self._most_values = 0, most_values

    def value(self, node: yaml.Node, path: str, depth: int) -> object:
        line, self._values = node.start_mark.line + 1, self._values + 1
        if self._values > self._most_values or depth > _MOST_DEPTH:
            raise UnreadableError(
                f"line {line}: with its aliases expanded, the file is past the limit of "
                f"{self._most_values:,} values or {_MOST_DEPTH} levels"
            )
        self.lines.setdefault(path, line)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(it, f"{path}[{n}]", depth + 1) for n, it in enumerate(node.value)]
        return node.value

    def _mapping(self, node: yaml.MappingNode, path: str, depth: int) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UnreadableError(f"line {line}: a key must be plain text")
            where = f"{path}.{key.value}".removeprefix(".")
            if key.value in lines:
                raise UnreadableError(
                    f"line {line}: `{clipped(where)}` is given twice, also in line "
                    f"{lines[key.value]}"
                )
            self.lines[where] = lines[key.value] = line
            if key.tag == _MERGE and isinstance(value, yaml.MappingNode):
                merged = dict(self.value(value, path, depth))  # type: ignore[call-overload]
            elif value.tag != _NULL:
                own[key.value] = self.value(value, where, depth)
            elif path and self._keep_empty_in in path.split("."):
                own[key.value] = ""
        return merged | own
