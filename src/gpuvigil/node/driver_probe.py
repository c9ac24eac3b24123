"""Checks the driver once, in a new process with a deadline. It never loads the driver."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.core.model.driver_probe import NO_MODULE, DriverProbeResult
from gpuvigil.core.text import clipped
from gpuvigil.formats.smi import read_listing
from gpuvigil.node import children
from gpuvigil.node.children import Process
from gpuvigil.node.driver import LIBRARY, library_under, loaded_module

_SMI_FOLDERS = ("usr/bin", "bin", "usr/lib/wsl/lib", "")


@dataclass
class DriverProbe:
    host_root: Path
    driver_root: Path | None = None
    """With None, the dynamic loader finds the library, as it will for the gated container."""
    wanted: int = 1
    through_smi: bool = False
    kill: Callable[[Process], None] = Process.kill
    _last: Process | None = field(default=None, init=False)

    def __call__(self, deadline: float) -> DriverProbeResult:
        if self._last and self._last.poll() is None:
            # SIGKILL does not end a wait in the driver, and more tries would only add stuck
            # processes.
            return DriverProbeResult(
                DriverState.HUNG, "a try that was killed is still blocked in the driver"
            )
        if not loaded_module(self.host_root):
            return NO_MODULE
        library = library_under(self.driver_root) if self.driver_root else LIBRARY
        if not library:
            return DriverProbeResult(
                DriverState.NO_LIBRARY, f"there is no {LIBRARY} in {self.driver_root}"
            )
        ask = self._ask_smi if self.through_smi else self._ask_nvml
        try:
            return ask(str(library), deadline)
        except OSError as error:
            return DriverProbeResult(DriverState.FAILED, f"a try cannot be started: {error}")

    def _ask_nvml(self, library: str, deadline: float) -> DriverProbeResult:
        # Without -P, a file in the working directory could replace a module.
        program = [sys.executable, "-P", "-m", "gpuvigil.node.nvml.count_gpus"]
        words = [*program, str(self.host_root), library, str(self.wanted)]
        output, status = self._run(words, deadline)
        for line in reversed(output.splitlines()):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(line, type=DriverProbeResult)
        if status is None:
            return DriverProbeResult(DriverState.HUNG, "NVML does not answer in time")
        last_line = clipped(output.strip().rpartition("\n")[2], 200)
        detail = f"the process that asks NVML ends with status {status}: {last_line}"
        return DriverProbeResult(DriverState.FAILED, detail.removesuffix(": "))

    def _ask_smi(self, library: str, deadline: float) -> DriverProbeResult:
        root = self.driver_root
        path = root and os.pathsep.join(str(root / folder) for folder in _SMI_FOLDERS)
        if not (program := shutil.which("nvidia-smi", path=path)):
            return DriverProbeResult(
                DriverState.NO_LIBRARY, f"there is no nvidia-smi in {root or 'PATH'}"
            )
        output, status = self._run(
            [program, "-L"], deadline, {"LD_PRELOAD": library} if root else {}
        )
        result = read_listing(output, status or 0)
        if status is None and not result.gpus:
            return DriverProbeResult(DriverState.HUNG, "nvidia-smi does not answer in time")
        return result

    def _run(
        self, words: Sequence[str], deadline: float, variables: Mapping[str, str] = {}
    ) -> tuple[str, int | None]:
        """Run a program. Return its output and its exit status, or None if it timed out."""
        process = self._last = children.start(words, variables)
        try:
            output = b"".join(it for _, it in children.outputs([process], deadline))
            return output.decode(errors="replace"), process.poll()
        finally:
            children.end(process, self.kill)
