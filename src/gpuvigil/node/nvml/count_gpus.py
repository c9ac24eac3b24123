"""Counts the GPUs that answer. Run as a process: count_gpus HOST_ROOT LIBRARY WANTED.

It prints a result after each answer, so the last line is valid even if it is then killed.
"""

import os
import sys
import threading
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec
import pynvml

from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.core.model.driver_probe import NO_MODULE, DriverProbeResult
from gpuvigil.core.text import counted, listed
from gpuvigil.node.driver import loaded_module
from gpuvigil.node.nvml.session import SessionError, described, session

# Without persistence mode, a GPU takes up to three seconds to come up.
_PATIENCE = 5.0

_Answers = SimpleQueue[tuple[int, str | None]]
"""A GPU's index, and what is wrong with it."""


def main(host_root: Path, library: str, wanted: int) -> None:
    # The parent checked too, but the module may have been unloaded since.
    if not loaded_module(host_root):
        _report(NO_MODULE)
        return
    try:
        with session(library):
            _count(pynvml.nvmlDeviceGetCount(), wanted)
    except SessionError as error:
        _report(DriverProbeResult(error.state, str(error)))


def _count(total: int, wanted: int) -> None:
    """Ask each GPU in its own thread, so that one that hangs does not hide the others."""
    answers = _Answers()
    troubles = dict.fromkeys(range(total), "does not answer")
    _report(_result(total, troubles))
    for index in range(total):
        threading.Thread(target=_ask, args=(index, answers), daemon=True).start()
    for _ in range(total):
        is_enough = total - len(troubles) >= wanted
        try:
            index, trouble = answers.get(timeout=_PATIENCE if is_enough else None)
        except Empty:
            # NVML cannot be shut down while a call runs. That call can also block our exit, so
            # close the output to tell the parent that we are done.
            os.closerange(1, 3)
            os._exit(0)
        if trouble:
            troubles[index] = trouble
        else:
            del troubles[index]
        _report(_result(total, troubles))


def _ask(index: int, answers: _Answers) -> None:
    try:
        pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        answers.put((index, f"says {described(error.value)}"))
    else:
        answers.put((index, None))


def _result(total: int, troubles: dict[int, str]) -> DriverProbeResult:
    detail = f"NVML lists {counted(total, 'GPU')}"
    if troubles:
        detail += ", but " + listed([f"GPU {index} {it}" for index, it in troubles.items()], 2)
    return DriverProbeResult(DriverState.READY, detail, total - len(troubles))


def _report(result: DriverProbeResult) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(result) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
