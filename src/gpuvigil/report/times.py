"""Formats times for output."""

from time import gmtime, strftime

from msgspec import Struct

_LEAST_SHIFT = 10.0


def stamp(time: float) -> str:
    return strftime("%Y-%m-%dT%H:%M:%SZ", gmtime(time))


class Stamps(Struct, frozen=True):
    """Formats the ledger's times by the reader's clock, which is `shift` seconds ahead."""

    shift: float = 0.0

    def __call__(self, time: float) -> str:
        return stamp(time + self.shift if abs(self.shift) >= _LEAST_SHIFT else time)
