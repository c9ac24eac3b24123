"""Parses YAML files that may contain secrets, so errors never quote them."""

import re
from typing import Any

import yaml

from gpuvigil.formats.text import UnreadableError

# An escape can produce these, but no file name, header or argument can contain them.
_UNUSABLE = re.compile(r"[\x00\ud800-\udfff]")


class _Loader(yaml.SafeLoader):
    def construct_scalar(self, node: Any) -> Any:
        value = super().construct_scalar(node)
        if _UNUSABLE.search(str(value)):
            line = node.start_mark.line + 1
            raise UnreadableError(f"an escape at line {line} stands for NUL or half a character")
        return value


def read_yaml(text: str) -> object:
    """Parse YAML. Raises UnreadableError, without the parser's message, which quotes the line."""
    try:
        return yaml.load(text, _Loader)
    except UnreadableError:
        raise
    # For a value such as 2026-13-45 or `!!bool x`, PyYAML raises other exceptions than its own.
    except Exception as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise UnreadableError(f"it is not valid YAML{place}") from None
