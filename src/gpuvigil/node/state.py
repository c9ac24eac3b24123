"""This host's state folder: atomic file writes, locks, the pause and a shared clock."""

import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from gpuvigil.core.errors import PlatformError
from gpuvigil.node.driver import boot_id

log = logging.getLogger(__name__)

PAUSE_VERSION = CLOCK_VERSION = 1
LEDGER, LEAD_LOCK = "ledger.json", "lead.lock"
_NVML_LOCK = "nvml.lock"

_Stored = TypeVar("_Stored")


class _Versioned(msgspec.Struct):
    version: int


class StateFolder:
    """Methods raise PlatformError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> bytes | None:
        with _explained("read", self.folder / name), suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None

    def load(
        self, name: str, kind: type[_Stored], version: int
    ) -> tuple[_Stored | None, str | None]:
        """Return a JSON file, or why it is lost. An unreadable one is kept as `*.unread`."""
        try:
            if (data := self.read(name)) is None:
                return None, None
        except PlatformError as error:
            return None, str(error)
        try:
            if (found := msgspec.json.decode(data, type=_Versioned).version) == version:
                return msgspec.json.decode(data, type=kind), None
            trouble = f"has version {found}, and this release reads {version}"
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            trouble = f"is damaged ({error})"
        with suppress(PlatformError):
            self.write(aside := f"{name}.unread", data)
            log.warning("%s %s; a copy is kept as %s", self.folder / name, trouble, aside)
        return None, f"{self.folder / name} {trouble}"

    def changed_at(self, name: str) -> int:
        """Return when a file was last written, or 0 if there is none."""
        with suppress(OSError):
            return (self.folder / name).stat().st_mtime_ns
        return 0

    def write(self, name: str, data: bytes) -> None:
        """Write a file atomically, and sync it to disk before returning."""
        path = self.folder / name
        draft = path.with_suffix(".new")
        with _explained("write", path):
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            folder = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def check_writable(self) -> None:
        with _explained("write to", self.folder):
            (probe := self.folder / f".probe-{os.getpid()}").write_bytes(b"\n")
            probe.unlink()

    def open_lock(self, name: str) -> IO[str]:
        with _explained("write to", self.folder):
            # Evidence holds logs, which not every user may read.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return (self.folder / name).open("a")

    @contextmanager
    def locked(self, name: str, how: int = fcntl.LOCK_EX) -> Iterator[IO[str]]:
        with self.open_lock(name) as file:
            with _explained("write to", self.folder):
                fcntl.flock(file, how)
            yield file

    def pause(self, seconds: float) -> None:
        with self.locked("ledger.lock"):
            pause = {
                "version": PAUSE_VERSION,
                "until": time.time() + seconds,
                "boot": _boot(),
                "until_uptime": time.monotonic() + seconds,
            }
            self.write("pause.json", json.dumps(pause).encode())

    def resume(self) -> bool:
        """End the pause. Return whether one was active."""
        was_paused = self.pause_left() > 0
        with _explained("remove", self.folder / "pause.json"):
            (self.folder / "pause.json").unlink(missing_ok=True)
        return was_paused

    def pause_left(self) -> float:
        """Return the seconds left of the pause. An unreadable pause lasts until `resume`.

        The date can be changed, so it is used only after a reboot.
        """
        if (data := self.read("pause.json")) is None:
            return 0
        try:
            pause = dict(json.loads(data))
            if pause.get("boot") == _boot() != "":
                return max(0, float(pause["until_uptime"]) - time.monotonic())
            return max(0, float(pause["until"]) - time.time())
        except (ValueError, LookupError, TypeError):
            return float("inf")

    def now(self) -> float:
        """Return the date when this folder was first used in this boot, plus the time since.

        So all users of the folder have the same clock, even if the date is changed.
        """
        with suppress(PlatformError, ValueError, LookupError, TypeError):
            clock = json.loads(self.read("clock.json") or "")
            if (clock["version"], clock["boot"]) == (CLOCK_VERSION, _boot() or None):
                return float(clock["booted"]) + time.monotonic()
        booted = time.time() - time.monotonic()
        with suppress(PlatformError):
            clock = {"version": CLOCK_VERSION, "boot": _boot(), "booted": booted}
            self.write("clock.json", json.dumps(clock).encode())
        return booted + time.monotonic()

    def open_nvml_lock(self) -> IO[str]:
        """Open the file on which each of our processes holds a shared lock while it has NVML
        loaded.
        """
        return self.open_lock(_NVML_LOCK)

    def share_nvml_lock(self) -> IO[str]:
        """Take the shared NVML lock. Raises BlockingIOError while `pause` is testing it."""
        file = self.open_nvml_lock()
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise
        return file

    def has_had_a_watch(self) -> bool:
        return any(any(self.folder.glob(f"*{it}")) for it in (LEDGER, LEAD_LOCK))

    def ledgers(self) -> list[str]:
        """Return the file names of the ledgers of all fleets."""
        with suppress(OSError):
            return [it.name for it in self.folder.glob(f"*{LEDGER}")]
        return []

    def has_had_an_agent(self) -> bool:
        return (self.folder / _NVML_LOCK).exists()

    def wait_until_nvml_is_free(self, timeout: float) -> bool:
        """Return False if one of our processes still has NVML loaded after `timeout`."""
        give_up = time.monotonic() + timeout
        with self.open_nvml_lock() as file:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
                if time.monotonic() > give_up:
                    return False
                time.sleep(0.05)


@cache
def _boot() -> str:
    return boot_id(Path("/"))


def is_in_place(lock: IO[str]) -> bool:
    """Return whether the lock's file still exists. A lock on a deleted file has no effect."""
    with suppress(OSError):
        return os.path.samestat(os.fstat(lock.fileno()), Path(lock.name).stat())
    return False


@contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlatformError(f"cannot {verb} {path}: {error.strerror}") from None
