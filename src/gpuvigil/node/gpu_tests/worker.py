"""Loads CUDA and runs tests. Run as a process: worker SECONDS NVML gpu|copies UUID[=CPUS]..."""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuvigil.core.gpu_tests.result import Outcome
from gpuvigil.node.gpu_tests.messages import Done, end_after, send


def main(nvml: Path, job: str, gpus: Sequence[str]) -> None:
    # libcuda asks for its compiler by name, and gets the one that is already loaded.
    with suppress(OSError):
        _load(nvml, "libnvidia-ptxjitcompiler.so")
    try:
        _load(nvml, "libcuda.so")
    except OSError as error:
        hint = "In a container, NVIDIA_DRIVER_CAPABILITIES needs `compute`"
        send(Done(Outcome.SKIPPED, f"CUDA cannot be loaded: {error}. {hint}"))
        return
    try:
        from gpuvigil.node.gpu_tests import exercises
    except ImportError as error:
        send(Done(Outcome.SKIPPED, f"{error}. Install gpuvigil with its extra `cuda`"))
        return
    if job == "gpu":
        exercises.exercise_gpu(gpus[0])
    else:
        named = (it.partition("=") for it in gpus)
        exercises.exercise_copies({gpu: _cpus(text) for gpu, _, text in named})


def _load(nvml: Path, name: str) -> None:
    """Prefer the library that has NVML's folder and version."""
    beside = nvml.with_name(nvml.name.replace("libnvidia-ml.so", name))
    ctypes.CDLL(str(beside) if nvml.is_absolute() and beside.exists() else f"{name}.1")


def _cpus(text: str) -> set[int]:
    """Read a list such as `0-15,32-47`."""
    ranges = ([*map(int, it.split("-"))] for it in text.split(",") if it)
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}


if __name__ == "__main__":
    end_after(sys.argv[1])
    main(Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
