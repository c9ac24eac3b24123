"""Finds the NVIDIA kernel module and the NVML library, without loading either."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuvigil.node.sysfs.files import number_in, text_of

LIBRARY = "libnvidia-ml.so.1"
"""With this bare name, the dynamic loader searches its own path."""
OPERATOR_ROOT = "run/nvidia/driver"

_ROOTS_ON_HOST = (OPERATOR_ROOT, "", "home/kubernetes/bin/nvidia")
_ROOTS_IN_CONTAINER = (f"/{OPERATOR_ROOT}", "/usr/local/nvidia", "/driver-root")
_TRIPLET = f"{os.uname().machine}-linux-gnu"
_FOLDERS = (
    f"usr/lib/{_TRIPLET}",
    "usr/lib64",
    f"lib/{_TRIPLET}",
    "lib64",
    "usr/lib/wsl/lib",
    "usr/lib",
    # Talos before 1.13.
    "usr/local/glibc/usr/lib",
    "usr/local/glibc/lib",
    "usr/local/lib",
    "",
)
_MOST_LINKS = 40


class Module(Struct, frozen=True):
    version: str = ""
    load: str = ""
    """Changes each time the module is loaded within one boot. Empty if the kernel gives no ID."""


def loaded_module(host_root: Path) -> Module | None:
    """Return the loaded module. With None, do not call NVML: it would load the module."""
    folder = host_root / "sys/module/nvidia"
    with suppress(OSError):
        # sysfs gives the folder a new inode number each time.
        load = str(folder.stat().st_ino)
        state = text_of(folder / "initstate")
        is_live = state == "live" if state else (folder / "refcnt").exists()
        return Module(text_of(folder / "version"), load) if is_live else None
    # WSL2 has no module, and a sandbox such as gVisor has no sysfs of the host's.
    signs = (host_root / "dev/dxg", host_root / "proc/driver/nvidia/version")
    return Module() if any(map(os.path.exists, signs)) else None


def boot_id(host_root: Path) -> str:
    return text_of(host_root / "proc/sys/kernel/random/boot_id")


def uptime(host_root: Path) -> float | None:
    return number_in(text_of(host_root / "proc/uptime"))


def library_under(root: Path) -> Path | None:
    """Return the library's path under a root. Load only that file: the root's libc may differ."""
    with suppress(OSError):
        files = (_resolve_within(root, f"{folder}/{LIBRARY}") for folder in _FOLDERS)
        return next((file for file in files if file and file.is_file()), None)
    return None


def libraries(host_root: Path, driver_root: Path | None, module: Module) -> list[str]:
    """Return the libraries to try, the most likely first."""
    if driver_root:
        return _found_under([driver_root])
    found = _found_under(
        [*(host_root / root for root in _ROOTS_ON_HOST), *map(Path, _ROOTS_IN_CONTAINER)]
    )
    matching = [it for it in found if module.version and it.endswith(f".so.{module.version}")]
    return list(dict.fromkeys([*matching, LIBRARY, *found]))


def _found_under(roots: Iterable[Path]) -> list[str]:
    return [str(file.absolute()) for file in map(library_under, roots) if file]


def _resolve_within(root: Path, name: str) -> Path | None:
    """Resolve links as chroot would. Debian's alternatives are absolute links."""
    path, parts, links = root, name.split("/"), 0
    while parts and links < _MOST_LINKS:
        part = parts.pop(0)
        if part == "..":
            path = path if path == root else path.parent
        elif part and (path / part).is_symlink():
            target = str((path / part).readlink())
            path = root if target.startswith("/") else path
            parts, links = [*target.split("/"), *parts], links + 1
        else:
            path /= part
    return None if parts else path
