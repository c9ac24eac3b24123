"""Waits for NVML events in a thread, so that an XID does not wait for the next sample."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from gpuvigil.node.nvml.messages import Identity, NvmlEvent

_XID = 0x8
# A MIG change, a failed retirement of memory, a GPU that is unavailable, a new recovery action.
_WORTH_A_POLL = 0x100 | 0x800 | 0x4000 | 0x8000
_NO_INSTANCE = 0xFFFFFFFF
_WAIT_MS = 250


class Events:
    def __init__(self, tell: Callable[[NvmlEvent], None]) -> None:
        self._tell = tell
        self._set: Any = None
        self._works = True
        # An event has only the GPU's handle, and by then the GPU may no longer answer.
        self._gpus: dict[int | None, Identity] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._wait, daemon=True)

    def register(self, handle: Any, identity: Identity) -> bool:
        """Register a GPU, and return whether its XIDs will arrive. It can be called repeatedly."""
        if _address(handle) not in self._gpus:
            with suppress(pynvml.NVMLError):
                supported = pynvml.nvmlDeviceGetSupportedEventTypes(handle)
                if supported & _XID:
                    self._set = self._set or pynvml.nvmlEventSetCreate()
                    wanted = supported & (_XID | _WORTH_A_POLL)
                    pynvml.nvmlDeviceRegisterEvents(handle, wanted, self._set)
                    self._gpus[_address(handle)] = identity
        if self._gpus and self._thread.ident is None:
            self._thread.start()
        return self._works and _address(handle) in self._gpus

    def close(self) -> None:
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
        if self._set:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._set)

    def _wait(self) -> None:
        while not self._stopping.is_set():
            try:
                event = pynvml.nvmlEventSetWait_v2(self._set, _WAIT_MS)
            except pynvml.NVMLError as error:
                worked, self._works = self._works, error.value == pynvml.NVML_ERROR_TIMEOUT
                if worked and not self._works:
                    self._tell(NvmlEvent())
                self._stopping.wait(0 if self._works else 1)
                continue
            gpu = self._gpus.get(_address(event.device))
            instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
            is_xid = event.eventType == _XID and gpu
            self._tell(NvmlEvent(gpu, event.eventData if is_xid else None, instance))


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
