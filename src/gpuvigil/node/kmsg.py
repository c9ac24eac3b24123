"""Reads /dev/kmsg. Each read gives one record, and fails if the buffer is too small."""

import logging
import os

log = logging.getLogger(__name__)

_ROOM = 1 << 16
_RECORDS_AT_A_TIME = 256


def read_records(file: int) -> tuple[bytes, bool]:
    """Read from a non-blocking file. Return the data, and whether that was all for now."""
    pieces = []
    for _ in range(_RECORDS_AT_A_TIME):
        try:
            pieces.append(os.read(file, _ROOM))
        except BrokenPipeError:
            log.warning("the kernel's ring buffer overran: some of its records were lost")
            continue
        except BlockingIOError:
            return b"".join(pieces), True
        if not pieces[-1]:
            return b"".join(pieces), True
    return b"".join(pieces), False
