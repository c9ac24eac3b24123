"""Events after which the agent cannot say that a GPU has no fault."""

from collections.abc import Iterable, Iterator
from zlib import crc32

from gpuvigil.core.model.agent_report import LONGEST_DETAIL, Unknown, UnknownCause
from gpuvigil.core.text import clipped

_MOST = 64


class Unknowns:
    """One for each cause and GPU. A reboot or a new load of the driver ends them all."""

    def __init__(self, saved: Iterable[Unknown] = ()) -> None:
        self._by_subject = {(it.cause, it.pci): it for it in saved}
        self._boot = self._load = ""

    def __iter__(self) -> Iterator[Unknown]:
        return iter(self._by_subject.values())

    def note_driver(self, boot: str, load: str) -> None:
        """`load` is empty while the driver is not loaded, or where the kernel does not tell."""
        self._boot, self._load = boot, load
        self._by_subject = {
            subject: it
            for subject, it in self._by_subject.items()
            if it.boot == boot and load in ("", it.load)
        }

    def add(self, cause: UnknownCause, detail: str, now: float, pci: str = "") -> None:
        """It gets a new id, so that an earlier release does not cover it."""
        identity = f"{cause}/{crc32(f'{self._boot}{pci}{now}'.encode()):08x}"
        if (cause, pci) in self._by_subject or len(self._by_subject) < _MOST:
            self._by_subject[cause, pci] = Unknown(
                cause, clipped(detail, LONGEST_DETAIL), identity, "", pci, self._boot, self._load
            )

    def remove(self, cause: UnknownCause, pci: str) -> None:
        self._by_subject.pop((cause, pci), None)

    def note_load_in_log(self) -> None:
        """After a loss of state, the line about a load may be an old one that is read again."""
        self._by_subject = {
            subject: it
            for subject, it in self._by_subject.items()
            if it.cause == UnknownCause.STATE_LOST
        }
