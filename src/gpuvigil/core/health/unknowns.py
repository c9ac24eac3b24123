"""Tracks the reasons why the agent may have missed a fault, such as a gap in the kernel log."""

from collections.abc import Iterable, Iterator
from zlib import crc32

from gpuvigil.core.model.agent_report import LONGEST_DETAIL, Unknown, UnknownCause
from gpuvigil.core.text import clipped

_MOST = 64


class Unknowns:
    """One entry for each cause and GPU. A reboot or a driver reload clears them all."""

    def __init__(self, saved: Iterable[Unknown] = ()) -> None:
        self._by_subject = {(it.cause, it.pci): it for it in saved}
        self._boot = self._load = ""

    def __iter__(self) -> Iterator[Unknown]:
        return iter(self._by_subject.values())

    def note_driver(self, boot: str, load: str) -> None:
        """`load` is empty if the driver is not loaded, or if the kernel gives no load ID."""
        self._boot, self._load = boot, load
        self._by_subject = {
            subject: it
            for subject, it in self._by_subject.items()
            if it.boot == boot and load in ("", it.load)
        }

    def add(self, cause: UnknownCause, detail: str, now: float, pci: str = "") -> None:
        """Add an entry with a new id, so that an earlier `release` does not apply to it."""
        identity = f"{cause}/{crc32(f'{self._boot}{pci}{now}'.encode()):08x}"
        if (cause, pci) in self._by_subject or len(self._by_subject) < _MOST:
            self._by_subject[cause, pci] = Unknown(
                cause, clipped(detail, LONGEST_DETAIL), identity, "", pci, self._boot, self._load
            )

    def remove(self, cause: UnknownCause, pci: str) -> None:
        self._by_subject.pop((cause, pci), None)

    def note_load_in_log(self) -> None:
        """Note a driver load.

        It does not clear lost state: the line may be an old one, read again.
        """
        self._by_subject = {
            subject: it
            for subject, it in self._by_subject.items()
            if it.cause == UnknownCause.STATE_LOST
        }
