"""Finds a program's flags in a container's command, also inside a shell script."""

import re
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress

_SHELL = re.compile(r"(?:.*/)?(?:ba|da|a|z)?sh")
_TAKES_A_SCRIPT = re.compile(r"-[a-z]*c[a-z]*")


def arguments_of(program: str, words: Sequence[str]) -> list[str]:
    """`words` is the container's command and then its arguments."""
    for at, script in enumerate(words[1:], 1):
        is_script = any(map(_SHELL.fullmatch, words[:at])) or f"{program} " in script
        if is_script and _TAKES_A_SCRIPT.fullmatch(words[at - 1]):
            return _in_script(program, script, words[at + 2 :])
    return [*words]


def flag_in(arguments: Sequence[str], names: Collection[str]) -> str | None:
    """Return a flag's last value. Go takes one or two dashes, and `=` or a space."""
    found = None
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.startswith("-") and name.lstrip("-") in names:
            found = value if equals else following
    return found


def _in_script(program: str, script: str, passed_on: Sequence[str]) -> list[str]:
    calls = re.findall(rf"{program}[ \t]+([-\"$][^;&|\n]*)", script.replace("\\\n", " "))
    with suppress(ValueError):
        words = shlex.split(calls[-1]) if calls else []
        return [each for word in words for each in (passed_on if word == "$@" else [word])]
    return []
