"""The folders on this host: its root, the driver's root and our state."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct


class HostConfig(Struct, frozen=True):
    host_root: Path = Path("/")
    """The folder that has the host's `proc` and `sys`."""
    driver_root: Path | None = None
    state_dir: Path | None = None

    @property
    def state_folder(self) -> Path:
        return self.state_dir or default_state_dir(os.environ)


def default_state_dir(environ: Mapping[str, str]) -> Path:
    if from_systemd := environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.partition(":")[0])
    if os.geteuid() == 0:
        return Path("/var/lib/gpuvigil")
    return Path(environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "gpuvigil")
