"""Finds the errors of CUDA, NCCL and a launcher among a test tool's lines."""

import re
from collections.abc import Iterable, Iterator

from gpuvigil.core.gpu_tests.cuda_errors import names_a_failure
from gpuvigil.core.gpu_tests.result import Outcome, Result, unfinished
from gpuvigil.core.text import clipped

_WRONG_DATA = "Invalid value when checking the pattern"
_OF_A_TOOL = re.compile(
    rf"Test (?:CUDA failure|NCCL failure|timeout)|Cuda failure|Invalid number of GPUs|"
    rf"{_WRONG_DATA}|in expression |ERROR: Testcase|Not Found: "
)
_OF_A_LAUNCHER = re.compile(
    r"\b(?:srun|sbatch|salloc|slurmstepd)[\w-]{0,64}: (?:error|fatal|Job step aborted)|"
    r"\b(?:mpirun|mpiexec|orterun|prterun)\S{0,16} (?:was unable|noticed|detected|has |failed)|"
    r"not enough slots|MPI_ABORT was invoked|error while loading shared libraries|"
    r": command not found|ssh: connect to host|nable to (?:establish a )?connect(?:ion)? to .*host"
)
_HOST = re.compile(r"(?<![\w.-])([\w.-]{1,253})(?:: Test |:\d+:\d+ \[)")


def error_result(test: str, node: str, text: str) -> Result:
    """Only some errors show that the hardware has failed."""
    evidence = clipped(" ".join(text.split()), 300)
    if _WRONG_DATA in text or names_a_failure(text):
        return Result(test, node, None, Outcome.FAILED, evidence)
    return unfinished(
        test, node, f"it did not finish, and no hardware failure is named: {evidence}"
    )


def errors_in(lines: Iterable[str], node: str) -> Iterator[Result]:
    """Yield each node's first hardware failure, and the first other error."""
    first: dict[str | None, Result] = {}
    for line in lines:
        if _OF_A_TOOL.search(line):
            host = _HOST.search(line)
            found = error_result("run", host[1] if host else node, line)
        elif _OF_A_LAUNCHER.search(line):
            why = f"the launcher reports an error: {clipped(line.strip(), 300)}"
            found = unfinished("launcher", node, why)
        else:
            continue
        first.setdefault(None if found.is_unfinished else found.node, found)
    yield from first.values()
