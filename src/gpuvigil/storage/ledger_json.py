"""Converts the ledger to and from JSON of limited size, and compresses its evidence."""

import gzip
import zlib

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.ledger import DAY, VERSION, WEEK, Ledger
from gpuvigil.core.model.remediation import Step
from gpuvigil.formats.text import BLANKS, UnreadableError, unpack

# A ConfigMap holds 1 MiB.
MAX_BYTES = 900_000
_MOST_ATTEMPTS = 500
_LONGEST_TEXT = 96_000
_MOST_EVIDENCE = 32_000


class _Versioned(Struct, omit_defaults=True):
    version: int
    packed: bytes = b""
    """A large ledger, as JSON in gzip."""


def read_ledger(text: str | None) -> Ledger:
    """Parse a ledger of any known version. Raises UnreadableError."""
    if text is None:
        return Ledger()
    try:
        text = text.strip(BLANKS)
        head = msgspec.json.decode(text, type=_Versioned)
        if not 1 <= (version := head.version) <= VERSION:
            raise UnreadableError(
                f"it has version {version}, and this release reads 1 to {VERSION}"
            )
        # Version 2 only adds quarantines, and version 3 checks and remediations. They have their
        # own numbers so that an older release does not drop them.
        plain = unpack(head.packed) if head.packed else text
        ledger = replace(msgspec.json.decode(plain, type=Ledger), version=VERSION)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UnreadableError(f"it is damaged ({error})") from None
    if any(not 0 <= attempt.step < len(attempt.steps) for attempt in ledger.attempts):
        raise UnreadableError("it is damaged (an attempt is at a step that it does not have)")
    return ledger


def write_ledger(ledger: Ledger, now: float) -> str:
    """Encode the ledger.

    Drop old attempts, then the oldest evidence and closed faults, but nothing that a budget counts.
    """
    attempts = [
        attempt
        for age, attempt in zip(range(len(ledger.attempts), 0, -1), ledger.attempts, strict=True)
        if attempt.outcome is None
        or attempt.started > now - (WEEK if age <= _MOST_ATTEMPTS else DAY)
    ]
    tried = {attempt.node for attempt in attempts}
    released = {
        node: at for node, at in ledger.released.items() if at > now - WEEK or node in tried
    }
    quarantine_times = {
        gpu: times
        for gpu, times in ledger.quarantine_times.items()
        if max(times, default=0) > now - WEEK
    }
    remediations = tuple(
        it
        for it in ledger.remediations
        if it.step is not Step.DONE or it.node in ledger.quarantines or it.since > now - WEEK
    )
    ledger = replace(
        ledger,
        attempts=tuple(attempts),
        released=released,
        quarantine_times=quarantine_times,
        remediations=remediations,
    )
    excess = len(msgspec.json.encode(ledger)) - MAX_BYTES
    for position, attempt in enumerate(attempts):
        if excess > 0 and attempt.outcome:
            attempts[position] = replace(attempt, evidence=b"")
            excess -= len(attempt.evidence) * 4 // 3  # base64
    return _fitted(replace(ledger, attempts=tuple(attempts))).decode()


def _fitted(ledger: Ledger) -> bytes:
    """A ledger stays readable for people until it is too large. Then it is compressed."""
    if len(data := msgspec.json.encode(ledger)) <= MAX_BYTES:
        return data
    while True:
        packed = msgspec.json.encode(_Versioned(VERSION, gzip.compress(data, 3, mtime=0)))
        # A fault that the agent still reports gets a mark again without its id, so these go last.
        old = [
            it for it in ledger.closed if it not in ledger.quarantines and it not in ledger.released
        ]
        if len(packed) <= MAX_BYTES or not old:
            return packed
        gone = set(old[: len(old) // 2 + 1])
        closed = {name: it for name, it in ledger.closed.items() if name not in gone}
        data = msgspec.json.encode(ledger := replace(ledger, closed=closed))


def pack_evidence(texts: dict[str, str]) -> bytes:
    longest = _LONGEST_TEXT
    while True:
        shortened = {title: _ends_of(text, longest) for title, text in texts.items()}
        packed = zlib.compress(msgspec.json.encode(shortened), 9)
        if len(packed) <= _MOST_EVIDENCE:
            return packed
        longest //= 2


def unpack_evidence(packed: bytes) -> dict[str, str]:
    try:
        plain = zlib.decompressobj().decompress(packed, 16 * _LONGEST_TEXT)
        return msgspec.json.decode(plain, type=dict[str, str])
    except (zlib.error, msgspec.DecodeError):
        return {}


def _ends_of(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    head, tail = text[: longest // 2], text[-longest // 2 :]
    return f"{head}\n[{len(text) - longest:,} characters left out]\n{tail}"
