"""The CUDA errors that show a GPU which cannot work. Any other proves nothing."""

from msgspec import Struct


class CudaFailure(Struct, frozen=True):
    words: str
    """CUDA's own text for the error, as tools print it."""
    advice: str


FABRIC_NOT_READY, UNKNOWN_ERROR = 802, 999
SETTINGS = frozenset({2, 100, 221, 304, 800})
"""No memory, no device, no compiler, and two ways to say that there is no permission."""
_RESET = "Reset the GPU or reboot the node. If it happens again, send the GPU for repair"
FAILURES = {
    214: CudaFailure("uncorrectable ECC error", _RESET),
    220: CudaFailure("uncorrectable NVLink error", _RESET),
    226: CudaFailure("Invalid access of peer GPU memory over nvlink or a hardware error", _RESET),
    700: CudaFailure("an illegal memory access was encountered", _RESET),
    714: CudaFailure("hardware stack error", _RESET),
    715: CudaFailure("an illegal instruction was encountered", _RESET),
    716: CudaFailure("misaligned address", _RESET),
    718: CudaFailure("invalid program counter", _RESET),
    719: CudaFailure("unspecified launch failure", _RESET),
    FABRIC_NOT_READY: CudaFailure(
        "system not yet initialized", "Check `systemctl status nvidia-fabricmanager`"
    ),
    803: CudaFailure(
        "unsupported display driver / cuda driver combination",
        "libcuda does not match the kernel module. After a driver upgrade, reboot the node",
    ),
}


def names_a_failure(text: str) -> bool:
    return any(it.words.lower() in text.lower() for it in FAILURES.values())
