"""Starts the agent's worker, without two imports that it does not need. They take 3 MiB."""

import os
import sys
from types import SimpleNamespace
from typing import Any, cast

modules = cast("dict[str, Any]", sys.modules)
# msgspec uses it if it is installed.
modules["typing_extensions"] = None
# pynvml imports this function and never calls it. We give it the library's path.
modules["ctypes.util"] = SimpleNamespace(find_library=lambda _: None)

from gpuvigil.node.nvml.worker import main  # noqa: E402

main()
# A normal exit would wait for the lock on stdin, which the listening thread holds.
os._exit(0)
