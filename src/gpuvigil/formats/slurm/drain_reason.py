"""Writes and parses our Slurm drain reason. It is a stored format.

Version 2: `gpuvigil: xid 79 @18:00 (v2 watch pci=0000:18:00 id=... gpu=... boot=... load=...)`

Version 1: `gpuvigil: xid 79 at 0000:18:00 (v1 watch id=... gpu=... boot=... load=...)`

For a failed check, its name stands in place of `xid 79`.

`sinfo -R` shows 20 characters, so version 2 puts the fault and the PCI bus in those. The reason has
no text from a log: a job chooses part of that, and Soperator replaces a node whose reason has
certain words. It fits in the 255 bytes that Slurm's accounting keeps.
"""

import re
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.health.gpu_count import NO_DRIVER
from gpuvigil.core.health.recovery import priority
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.remediation.quarantine import NO_ID

VERSION = 2
PREFIX = "gpuvigil: "

_KEPT = {"id": 48, "gpu": 40, "boot": 36, "load": 12}
_PCI = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}"
_WORDS = {
    Code.XID: "fault",
    Code.GPU_LOST: "lost",
    Code.MEMORY_FAILED: "memory",
    Code.DRIVER_HUNG: "hung",
}
_CODES = {
    **{code.value: code for code in _WORDS},
    **{word: code for code, word in _WORDS.items()},
    "no driver": Code.GPU_LOST,
    **{name: check.code for name, check in CHECKS.items()},
}
# What slurmctld appends to a reason, each after " : ". Any other addition is a person's.
_SLURMS_SUFFIX = (
    r"(?i:reboot (?:asap|requested|issued|complete|timed out|cancell?ed))|Not responding"
    r"|ResumeTimeout reached|Node unexpectedly rebooted|Powered down(?: after \w+)?"
    r"|(?:Prolog|Epilog) error|Prolog/Epilog failure|Kill task failed"
)


class Author(StrEnum):
    """Who drained the node. Each undrains only its own drains, since each has its own ledger."""

    WATCH = "watch"
    HEALTHCHECK = "healthcheck"


_REASON = re.compile(
    rf"{PREFIX}(?:GPU )?(?P<code>{'|'.join(_CODES)})(?: (?P<xid>[0-9]{{1,9}}))?"
    rf"(?: at (?P<pci>{_PCI})| ?@[0-9a-f:]+)?(?P<more> and [0-9]+ more)?"
    rf" \(v[12] (?P<author>{'|'.join(Author)})(?: pci=(?P<pci2>{_PCI}))?(?P<kept>( \w+=[\w-]+)*)\)"
    rf"(?P<suffix>(?: : (?:{_SLURMS_SUFFIX}))*)",
    re.ASCII,
)


class Drain(Struct, frozen=True):
    author: Author
    summary: str
    fault: Fault
    """The most severe fault, with enough to detect its recovery if the ledger is lost."""
    slurms_suffix: str = ""


def write_reason(author: Author, faults: Sequence[Fault]) -> str:
    fault = max(faults, key=priority)
    pci = fault.pci if re.fullmatch(_PCI, fault.pci) else ""
    more = f" and {len(faults) - 1} more" if len(faults) > 1 else ""
    kept = "".join(
        f" {key}={getattr(fault, key)}"
        for key, longest in _KEPT.items()
        if re.fullmatch(rf"[\w-]{{1,{longest}}}", getattr(fault, key), re.ASCII)
    )
    return (
        f"{PREFIX}{_headline(fault, pci)}{more} (v{VERSION} {author}{pci and f' pci={pci}'}{kept})"
    )


def read_reason(text: str) -> Drain | None:
    """Parse a reason. One that a person edited, or a later release wrote, is not ours."""
    if not (match := _REASON.fullmatch(text)):
        return None
    code, pci = _CODES[match["code"]], match["pci"] or match["pci2"] or ""
    check = match["code"] if code is Code.CHECK_FAILED else ""
    summary = " ".join(filter(None, (check or code, match["xid"], pci and f"at {pci}")))
    summary += match["more"] or ""
    kept = dict(word.split("=") for word in match["kept"].split())
    fault = Fault(
        kept.get("id", NO_ID),
        code,
        f"Slurm has it drained for {summary}",
        time=0,
        gpu=kept.get("gpu", ""),
        pci=pci,
        xid=int(match["xid"]) if match["xid"] else None,
        boot=kept.get("boot", ""),
        load=kept.get("load", ""),
        check=check,
    )
    return Drain(Author(match["author"]), summary, fault, match["suffix"])


def _headline(fault: Fault, pci: str) -> str:
    if fault.id.startswith(NO_DRIVER):
        return "no driver"
    what = fault.check or _WORDS[fault.code]
    if fault.xid is not None:
        what = f"{'xid' if fault.code is Code.XID else what} {fault.xid}"
    elif not (pci or fault.check):
        what = f"GPU {what}"
    # If the domain is not 0, it is what identifies a GPU in the node.
    where = pci.removeprefix("0000:") if pci.startswith("0000:") else pci.lstrip("0")
    return f"{what}{' ' * (len(what) < 7)}@{where}" if pci else what
