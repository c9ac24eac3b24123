"""Reads and restarts this host's systemd services, with systemctl."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuvigil.clients.command import run_program

_PROPERTIES = "ActiveState,InvocationID,ActiveEnterTimestampMonotonic,ControlGroup,MemoryMax"


@dataclass(frozen=True)
class Service:
    name: str
    state: str
    invocation: str
    """Changes with each start."""
    age: float | None
    cgroup: str
    memory_limit: float | None

    @property
    def is_active(self) -> bool:
        return self.state == "active"


async def show(name: str, timeout: float) -> Service:
    """Read a unit's status. A unit that does not exist is inactive. Raises PlatformError."""
    text = await run_program(
        ["systemctl", "show", f"--property={_PROPERTIES}", "--", name], timeout
    )
    told = dict(line.partition("=")[::2] for line in text.splitlines())
    entered, limit = told.get("ActiveEnterTimestampMonotonic", ""), told.get("MemoryMax", "")
    return Service(
        name,
        told.get("ActiveState", "unknown"),
        told.get("InvocationID", ""),
        time.monotonic() - int(entered) / 1e6 if entered.isdecimal() and int(entered) else None,
        told.get("ControlGroup", ""),
        # Old releases write "no limit" as the largest number.
        int(limit) if limit.isdecimal() and int(limit) < 2**63 else None,
    )


async def try_restart(name: str, timeout: float) -> None:
    """Restart a unit if it runs. A stopped unit stays stopped. Raises PlatformError."""
    await run_program(["systemctl", "try-restart", "--no-ask-password", "--", name], timeout)


async def journal(name: str, timeout: float) -> str:
    return await run_program(["journalctl", "--no-pager", "--lines=200", f"--unit={name}"], timeout)


def working_set(service: Service, host_root: Path) -> float | None:
    """Return a service's memory in bytes, without reclaimable file cache. Needs cgroup v2."""
    folder = host_root / "sys/fs/cgroup" / service.cgroup.lstrip("/")
    with suppress(OSError, ValueError):
        used = int((folder / "memory.current").read_text())
        words = (folder / "memory.stat").read_text().split()
        return used - int(words[words.index("inactive_file") + 1]) if service.cgroup else None
    return None
