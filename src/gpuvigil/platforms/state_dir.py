"""The ledger, the pause and the lead as files, for everything outside Kubernetes."""

import asyncio
import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.platform import Snapshot
from gpuvigil.core.words import span

log = logging.getLogger(__name__)

PAUSE_VERSION = 1


def default_state_dir(environment: Mapping[str, str]) -> Path:
    if told := environment.get("STATE_DIRECTORY"):  # systemd's
        return Path(told.partition(":")[0])
    if os.geteuid() == 0:
        return Path("/var/lib/gpuvigil")
    return Path(environment.get("XDG_STATE_HOME") or Path.home() / ".local/state", "gpuvigil")


class StateDir:
    """Methods raise PlatformError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.held = False
        self._ledger, self._pause = folder / "ledger.json", folder / "pause.json"

    async def load(self) -> Snapshot:
        data = self._read(self._ledger)
        text = None if data is None else data.decode(errors="replace")
        return Snapshot(text, _revision(data), self._paused())

    async def save(self, text: str, revision: str | None) -> bool:
        with self._lock("ledger.lock", fcntl.LOCK_EX):
            if _revision(self._read(self._ledger)) != revision:
                return False
            self._write(self._ledger, text)
        return True

    async def keep(self) -> None:
        """The kernel frees the lock when its holder dies."""
        said = False
        while True:
            try:
                with self._lock("lead.lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
                    self.held = True
                    await asyncio.Event().wait()
            except PlatformError as error:
                if not said:
                    log.warning("standing by, since another watch may lead here (%s)", error)
                said = True
            finally:
                self.held = False
            await asyncio.sleep(1)

    def pause(self, seconds: float) -> None:
        with self._lock("ledger.lock", fcntl.LOCK_EX):
            until = time.time() + seconds
            self._write(self._pause, json.dumps({"version": PAUSE_VERSION, "until": until}))

    def resume(self) -> bool:
        """Whether a pause was in force."""
        was_paused = self._paused() is not None
        with self._explained("remove", self._pause):
            self._pause.unlink(missing_ok=True)
        return was_paused

    def _paused(self) -> str | None:
        if (data := self._read(self._pause)) is None:
            return None
        try:
            left = float(json.loads(data)["until"]) - time.time()
        except (ValueError, LookupError, TypeError):
            return f"{self._pause} is there but unreadable; `gpuvigil resume` removes it"
        return f"`gpuvigil pause` is in force for another {span(left)}" if left > 0 else None

    def _read(self, path: Path) -> bytes | None:
        with self._explained("read", path), suppress(FileNotFoundError):
            return path.read_bytes()
        return None

    def _write(self, path: Path, text: str) -> None:
        """Whole or not at all, and on the disk before any action that it records."""
        draft = path.with_suffix(".new")
        with self._explained("write", path):
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            folder = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    @contextmanager
    def _lock(self, name: str, how: int) -> Iterator[None]:
        with self._explained("write to", self.folder):
            # Evidence holds logs, which not every user may read.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self.folder / name).open("a") as file:
                fcntl.flock(file, how)
                yield

    @staticmethod
    @contextmanager
    def _explained(verb: str, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PlatformError(f"cannot {verb} {path}: {error.strerror}") from None


def _revision(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()
