"""Reads dcgm-exporter's HPC job mapping: one file for each GPU, with one job on each line."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuvigil.formats.text import BLANKS, UnreadableError, decode

_NAME = re.compile(r"[0-9]+(\.[0-9]+)?")
_LONGEST_FILE = 16 * 1024
_MOST_JOBS = 128
_LONGEST_PAUSE = 1.0


async def follow_jobs(
    folder: Path, interval: float, tell: Callable[[Mapping[str, Sequence[str]]], None]
) -> None:
    while True:
        # The folder may be on a network file system, and no scrape must wait for it.
        tell(await asyncio.to_thread(read_jobs, folder))
        await asyncio.sleep(min(interval, _LONGEST_PAUSE))


def read_jobs(folder: Path) -> dict[str, list[str]]:
    with suppress(OSError):
        return {
            file.name: _jobs_in(file) for file in folder.iterdir() if _NAME.fullmatch(file.name)
        }
    return {}


def _jobs_in(file: Path) -> list[str]:
    with suppress(OSError, UnreadableError):
        if file.is_file():
            with file.open("rb") as stream:
                lines = decode(stream.read(_LONGEST_FILE)).split("\n")
            return list(filter(None, (line.strip(BLANKS) for line in lines)))[:_MOST_JOBS]
    return []
