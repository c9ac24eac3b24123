"""The reason by which a drain is known as ours. It is a stored format:

    gpuvigil: xid 79 at 0000:18:00 and 1 more (v1 watch id=... gpu=... boot=... load=...)

It has no text from a log: a job chooses part of that, and Soperator replaces a node whose reason
has certain words in it. It stays within the 255 bytes that Slurm's accounting keeps.
"""

import re
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from gpuvigil.core.findings import Code, Kind
from gpuvigil.core.proof import gravity
from gpuvigil.core.quarantine import NO_ID
from gpuvigil.core.witness import Fault

VERSION = 1
PREFIX = "gpuvigil: "

_KEPT = {"id": 48, "gpu": 40, "boot": 36, "load": 12}
_PCI = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}"
_CODES = {code.value: code for code in Code if code.kind is Kind.GPU}


class Author(StrEnum):
    """Each lifts only its own drains, since each has its own ledger."""

    WATCH = "watch"
    HEALTHCHECK = "healthcheck"


_REASON = re.compile(
    rf"{PREFIX}(?P<summary>(?P<code>{'|'.join(_CODES)})"
    rf"(?: (?P<xid>[0-9]{{1,9}}))?(?: at (?P<pci>{_PCI}))?"
    rf"(?: and [0-9]+ more)?) \(v{VERSION} (?P<author>{'|'.join(Author)})(?P<kept>( \w+=[\w-]+)*)\)"
    # Slurm adds these by itself.
    r"(?: : (?:reboot [a-z ]+|Not responding))*",
    re.ASCII,
)


class Drain(Struct, frozen=True):
    author: Author
    summary: str
    fault: Fault
    """The gravest, with as much as its proof needs if the ledger is lost."""


def write_reason(author: Author, faults: Sequence[Fault]) -> str:
    fault = max(faults, key=gravity)
    words = [
        fault.code if fault.code.kind is Kind.GPU else Code.XID,
        "" if fault.xid is None else str(fault.xid),
        f"at {fault.pci}" if re.fullmatch(_PCI, fault.pci) else "",
        f"and {len(faults) - 1} more" if len(faults) > 1 else "",
    ]
    kept = "".join(
        f" {key}={getattr(fault, key)}"
        for key, longest in _KEPT.items()
        if re.fullmatch(rf"[\w-]{{1,{longest}}}", getattr(fault, key), re.ASCII)
    )
    return f"{PREFIX}{' '.join(filter(None, words))} (v{VERSION} {author}{kept})"


def read_reason(text: str) -> Drain | None:
    """What a person has edited, or a later release wrote, is left alone like anyone else's."""
    if not (match := _REASON.fullmatch(text)):
        return None
    kept = dict(word.split("=") for word in match["kept"].split())
    fault = Fault(
        kept.get("id", NO_ID),
        _CODES[match["code"]],
        f"Slurm has it drained for {match['summary']}",
        time=0,
        gpu=kept.get("gpu", ""),
        pci=match["pci"] or "",
        xid=int(match["xid"]) if match["xid"] else None,
        boot=kept.get("boot", ""),
        load=kept.get("load", ""),
    )
    return Drain(Author(match["author"]), match["summary"], fault)
