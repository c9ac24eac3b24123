"""Judges the saved output of test tools, for `gpuvigil test FILE`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from gpuvigil.core.errors import InputError
from gpuvigil.core.gpu_tests.readings import Reading, judged
from gpuvigil.core.gpu_tests.result import Result, unfinished
from gpuvigil.formats.test_tools.saved import read_saved
from gpuvigil.formats.text import MAX_BYTES, UnreadableError, decode


def judge_files(names: Sequence[str]) -> list[Result]:
    """Raises InputError if no file can be read. One of several gives a result that says so."""
    readings, errors = list[Reading](), dict[str, str]()
    for name in dict.fromkeys(names):
        try:
            with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
                text = decode(file.read(MAX_BYTES + 1))
            readings += read_saved(text, "standard input" if name == "-" else name)
        except OSError as error:
            errors[name] = f"cannot read {name}: {error.strerror}"
        except UnreadableError as error:
            errors[name] = f"cannot read {name}: {error}"
    if not readings:
        raise InputError(next(iter(errors.values())))
    return [*judged(readings), *(unfinished("file", name, it) for name, it in errors.items())]
