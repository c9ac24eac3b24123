"""Reboots this host, at most once for each boot ID."""

import os
import signal
from pathlib import Path

from gpuvigil.core.errors import PlatformError
from gpuvigil.node.driver import boot_id
from gpuvigil.node.sysfs.files import text_of

# For systemd, this signal is the same as `systemctl reboot`, and it needs no program of the host.
_REBOOT = 5


def reboot_once(host_root: Path, boot: str) -> str:
    """Return what was done. Raises PlatformError."""
    if not (current := boot_id(host_root)):
        raise PlatformError("the boot ID cannot be read, so nothing was done")
    if current != boot:
        return f"The boot ID is {current} and not {boot}, so nothing was done."
    if (first := text_of(host_root / "proc/1/comm")) != "systemd":
        raise PlatformError(
            f"process 1 is {first!r} and not systemd: give the watch a --reboot-command"
        )
    try:
        os.kill(1, signal.SIGRTMIN + _REBOOT)
    except OSError as error:
        raise PlatformError(f"cannot send systemd a signal: {error.strerror}") from None
    return "systemd was asked to reboot."
