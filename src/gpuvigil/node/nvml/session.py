"""Opens NVML, and says what its return codes mean for the driver's state."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pynvml

from gpuvigil.core.model.agent_report import DriverState

UNSUPPORTED = frozenset(
    {
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        # A driver returns these for a field or a struct that is newer than the driver.
        pynvml.NVML_ERROR_INVALID_ARGUMENT,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
        pynvml.NVML_ERROR_DEPRECATED,
    }
)
ENDS_THE_SESSION = {
    pynvml.NVML_ERROR_UNINITIALIZED: DriverState.FAILED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: DriverState.ABSENT,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: DriverState.MISMATCH,
}
_NO_ACCESS = (
    pynvml.NVML_ERROR_UNKNOWN,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_OPERATING_SYSTEM,
)


class SessionError(Exception):
    def __init__(self, state: DriverState, detail: str) -> None:
        super().__init__(detail)
        self.state = state


@contextmanager
def session(library: str) -> Iterator[None]:
    """Open NVML. Raises SessionError, also for an NVML error inside the block.

    Call it only while the module is loaded. The library stays mapped until the process ends.
    """
    try:
        # By itself, pynvml searches only the loader's path.
        pynvml.nvmlLib = ctypes.CDLL(library)
    except OSError as error:
        raise SessionError(DriverState.NO_LIBRARY, f"NVML cannot be loaded: {error}") from None
    try:
        pynvml.nvmlInit()
        try:
            yield
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        state = ENDS_THE_SESSION.get(error.value, DriverState.FAILED)
        hint = ": this process may lack access to /dev/nvidia*" if error.value in _NO_ACCESS else ""
        raise SessionError(state, f"{library} says {described(error.value)}{hint}") from None


def described(code: int) -> str:
    return f'"{pynvml.NVMLError(code)}" (NVML error {code})'
