"""Parses the output of `nvidia-smi -L`."""

import re

from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.core.model.driver_probe import DriverProbeResult
from gpuvigil.core.text import clipped, counted

_GPU = re.compile(r"^GPU \d+: .*\(UUID: GPU-", re.MULTILINE)
# Its exit status is NVML's return code.
_STATES = {9: DriverState.ABSENT, 12: DriverState.NO_LIBRARY, 18: DriverState.MISMATCH}


def read_listing(text: str, status: int) -> DriverProbeResult:
    """Count the listed GPUs. Ignore the exit status then, because one broken GPU makes it fail."""
    if gpus := len(_GPU.findall(text)):
        return DriverProbeResult(
            DriverState.READY, f"nvidia-smi lists {counted(gpus, 'GPU')}", gpus
        )
    said = clipped(" ".join(text.split()), 200)
    detail = f"nvidia-smi lists no GPU and exits with {status}: {said}".removesuffix(": ")
    return DriverProbeResult(_STATES.get(status, DriverState.FAILED), detail)
