"""Decides whether NVML may be opened now. An open session blocks driver upgrades and resets."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.node.driver import OPERATOR_ROOT, Module, loaded_module
from gpuvigil.node.state import StateFolder

# The driver container's startup probe writes this, and its preStop hook removes it.
_READY_FILE = "run/nvidia/validations/.driver-ctr-ready"
_STOP_PAUSE = 120.0


class NvmlPermission(Struct, frozen=True):
    module: Module | None
    blocker: tuple[DriverState, str] | None = None
    briefly: bool = False
    """The driver may be unloaded soon, so close NVML after each sample."""


class NvmlAccess:
    def __init__(
        self, host_root: Path, state: StateFolder, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._host_root = host_root
        self._state = state
        self._clock = clock
        self._ready_files = {host_root / _READY_FILE, Path("/", _READY_FILE)}
        self._module: Module | None = None
        self._signs: set[Path] = set()
        """The files that have shown that a driver container runs."""
        self._stopped_at: float | None = None

    def note_library(self, library: str) -> None:
        """Note the library in use. It disappears when the driver container's root is unmounted."""
        if f"/{OPERATOR_ROOT}/" in library:
            self._signs.add(Path(library))

    def now(self) -> NvmlPermission:
        module = loaded_module(self._host_root)
        if module != self._module:
            self._module, self._signs, self._stopped_at = module, set(), None
        if self._is_paused():
            return NvmlPermission(module, (DriverState.PAUSED, "`gpuvigil pause` is active"))
        if module is None:
            return NvmlPermission(None, (DriverState.ABSENT, "the nvidia module is not loaded"))

        ready = set(filter(os.path.exists, self._ready_files))
        self._signs |= ready
        if all(map(os.path.exists, self._signs)):
            self._stopped_at = None
            expects_one = self._signs and any(it.parent.is_dir() for it in self._ready_files)
            return NvmlPermission(module, briefly=bool(expects_one) and not ready)
        self._stopped_at = self._clock() if self._stopped_at is None else self._stopped_at
        if self._clock() - self._stopped_at < _STOP_PAUSE:
            return NvmlPermission(module, (DriverState.PAUSED, "the driver container is stopping"))
        return NvmlPermission(module, briefly=True)

    def _is_paused(self) -> bool:
        try:
            return self._state.pause_left() > 0
        except PlatformError:
            return False
