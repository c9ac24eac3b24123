"""One GPU through CUDA's driver API. Only a child process imports this module."""

import ctypes
import uuid
from array import array
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from gpuvigil.core.gpu_tests.cuda_errors import FAILURES
from gpuvigil.node.gpu_tests.kernels import BLOCKS, PTX, THREADS

OUT_OF_MEMORY, NO_DEVICE = 2, 100
_ALREADY_ENABLED = 704
_TIMINGS = 5


class CudaError(Exception):
    def __init__(self, call: str, code: int, name: str) -> None:
        super().__init__(f"{call} says {name} ({code})")
        self.code = code


def call(function: str, *arguments: object) -> Any:
    """Return the first value that the function gives. Raises CudaError."""
    status, *values = getattr(driver, function)(*arguments)
    if status:
        raise CudaError(function, int(status), status.name)
    return values if len(values) > 1 else next(iter(values), None)


class Device:
    """Its memory is freed when the process ends. Methods raise CudaError."""

    def __init__(self, wanted: str) -> None:
        call("cuInit", 0)
        # CUDA and NVML number the GPUs differently.
        devices = (call("cuDeviceGet", it) for it in range(call("cuDeviceGetCount")))
        self._device = next((it for it in devices if wanted.endswith(_uuid_of(it))), None)
        if self._device is None:
            raise CudaError("cuDeviceGetUuid", NO_DEVICE, "that CUDA does not list this GPU")
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self._module = self._call("cuModuleLoadData", PTX.read_bytes() + b"\0")
        self._counter = self.allocate(8)

    def free_bytes(self) -> int:
        free, _ = self._call("cuMemGetInfo")
        integrated = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED
        # Such a GPU has no memory of its own, and must leave the host's processes theirs.
        return int(free // 4 if call("cuDeviceGetAttribute", integrated, self._device) else free)

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def allocate_on_host(self, size: int) -> int:
        return int(self._call("cuMemHostAlloc", size, 0))

    def set_words(self, address: int, value: int, words: int) -> None:
        self._call("cuMemsetD32", address, value, words)

    def read_words(self, address: int, words: int) -> "array[int]":
        data = bytearray(4 * words)
        self._call("cuMemcpyDtoH", data, address, len(data))
        return array("I", data)

    def fill(self, address: int, size: int, key: int) -> None:
        self._launch("fill", ctypes.c_uint64(address), *_pattern(size, key))

    def wrong_words(self, address: int, size: int, key: int) -> int:
        self.set_words(self._counter, 0, 2)
        counter = ctypes.c_uint64(self._counter)
        self._launch("verify", ctypes.c_uint64(address), *_pattern(size, key), counter)
        low, high = self.read_words(self._counter, 2)
        return high << 32 | low

    def compute(self, address: int) -> None:
        self._launch("compute", ctypes.c_uint64(address))

    def seconds_to_host(self, host: int, address: int, size: int) -> float:
        return self._timed(lambda: self._call("cuMemcpyDtoHAsync", host, address, size, 0))

    def seconds_from_host(self, address: int, host: int, size: int) -> float:
        return self._timed(lambda: self._call("cuMemcpyHtoDAsync", address, host, size, 0))

    def connect(self, peer: "Device") -> bool:
        """Return whether copies go to the peer directly, and not through the host."""
        if not call("cuDeviceCanAccessPeer", self._device, peer._device):
            return False
        try:
            self._call("cuCtxEnablePeerAccess", peer._context, 0)
        except CudaError as error:
            if error.code in FAILURES:
                raise
            return error.code == _ALREADY_ENABLED
        return True

    def seconds_to_peer(self, peer: "Device", target: int, address: int, size: int) -> float:
        ends = target, peer._context, address, self._context
        return self._timed(lambda: self._call("cuMemcpyPeerAsync", *ends, size, 0))

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def _timed(self, copy: Callable[[], object]) -> float:
        """Return the best of several times, because an idle link needs a moment to speed up."""
        start, end = (self._call("cuEventCreate", 0) for _ in range(2))
        times = []
        for _ in range(_TIMINGS):
            call("cuEventRecord", start, 0)
            copy()
            call("cuEventRecord", end, 0)
            call("cuEventSynchronize", end)
            times.append(float(call("cuEventElapsedTime", start, end)) / 1000)
        return max(min(times), 1e-9)

    def _launch(self, name: str, *arguments: ctypes.c_uint32 | ctypes.c_uint64) -> None:
        kernel = self._call("cuModuleGetFunction", self._module, name.encode())
        values = tuple(it.value for it in arguments), tuple(map(type, arguments))
        call("cuLaunchKernel", kernel, BLOCKS, 1, 1, THREADS, 1, 1, 0, 0, values, 0)
        self.wait()

    def _call(self, function: str, *arguments: object) -> Any:
        call("cuCtxSetCurrent", self._context)
        return call(function, *arguments)


def _pattern(size: int, key: int) -> tuple[ctypes.c_uint64, ctypes.c_uint32]:
    return ctypes.c_uint64(size // 4), ctypes.c_uint32(key)


def _uuid_of(device: object) -> str:
    # The first version gives a MIG instance the UUID of its whole GPU.
    return str(uuid.UUID(bytes=bytes(call("cuDeviceGetUuid_v2", device).bytes)))
