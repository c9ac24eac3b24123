"""Runs a program without a shell, with a timeout."""

import asyncio
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.text import clipped, span

MOST_OUTPUT = 32 << 20
"""Room for Slurm's list of 20,000 nodes."""


async def run_program(
    words: Sequence[str],
    timeout: float,
    variables: Mapping[str, str] = {},
    only_stdout: bool = False,
) -> str:
    """Return the program's output. Raises PlatformError unless it exits 0 in time."""
    # A file, not a pipe: a daemon that the program leaves behind would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = await asyncio.create_subprocess_exec(
                *words,
                env={**os.environ, **variables},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=errors if only_stdout else output,
                start_new_session=True,
            )
        except OSError as error:
            raise PlatformError(f"cannot run {words[0]}: {error.strerror}") from None
        try:
            await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise PlatformError(f"{words[0]} did not end within {span(timeout)}") from None
        # The output of a failed program can have secrets, so only its errors are quoted.
        source = errors if only_stdout and process.returncode else output
        source.seek(0)
        text = source.read(MOST_OUTPUT).decode(errors="replace")
    if process.returncode:
        said = clipped(" ".join(text.split()), 200)
        raise PlatformError(
            f"{words[0]} exited with {process.returncode}: {said}".removesuffix(": ")
        )
    return text
