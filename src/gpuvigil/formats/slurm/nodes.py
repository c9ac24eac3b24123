"""Parses `scontrol show node`. Its `--json` needs a plugin, and changes with each release."""

import re
from contextlib import suppress

import msgspec
from msgspec import Struct

from gpuvigil.formats.slurm.gres import Gres, read_gres

_RECORD = re.compile(r"^(?=NodeName=)", re.MULTILINE)
_FREE_TEXT = ("OS", "Reason", "Comment", "Extra")
_STAMP = re.compile(r" \[[^\[\]@]*@([^\[\]]*)\]$")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
# Further lines of a reason are indented deeper than fields are.
_MORE_REASON = " " * 10
_SIGNS = {
    "*": "NOT_RESPONDING",
    "~": "POWERED_DOWN",
    "#": "POWERING_UP",
    "%": "POWERING_DOWN",
    "!": "POWER_DOWN",
    "$": "MAINTENANCE",
    "@": "REBOOT_REQUESTED",
    "^": "REBOOT_ISSUED",
}
_SPELLINGS = {"DRAINED": "DRAIN", "DRAINING": "DRAIN", "MAINT": "MAINTENANCE"}


class SlurmNode(Struct, frozen=True):
    name: str
    address: str
    gres: Gres = Gres()
    state: frozenset[str] = frozenset()
    reason: str = ""
    hostname: str = ""
    host: str = ""
    """The Kubernetes node or the cloud instance that it runs on, if Slurm was told."""
    restarted_after_reason: bool = False
    """Its slurmd has started since the reason was set."""
    partitions: tuple[str, ...] = ()


class _SlinkyComment(Struct):
    node: str


def read_nodes(text: str) -> dict[str, SlurmNode]:
    nodes = (_node(_fields(record)) for record in _RECORD.split(text)[1:])
    return {node.name: node for node in nodes}


def read_state(text: str) -> frozenset[str]:
    """Return the base state and its flags, which can be words or symbols."""
    words = (_SPELLINGS.get(word, word) for word in re.findall(r"\w+", text.upper()))
    return frozenset((*words, *(flag for sign, flag in _SIGNS.items() if sign in text)))


def _fields(record: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for line in record.split("\n"):
        key, _, rest = line.strip().partition("=")
        if line.startswith(_MORE_REASON) and "Reason" in fields:
            fields["Reason"] += f" {line.strip()}"
        elif key in _FREE_TEXT:
            if key == "Reason" and (stamp := _STAMP.search(rest)):
                rest = rest[: stamp.start()]
                fields.setdefault("ReasonTime", stamp[1])
            fields.setdefault(key, rest)
        else:
            for key, _, value in (word.partition("=") for word in line.split()):
                fields.setdefault(key, "" if value == "(null)" else value)
    return fields


def _node(fields: dict[str, str]) -> SlurmNode:
    name, hostname = fields["NodeName"], fields.get("NodeHostName", "")
    times = fields.get("ReasonTime", ""), fields.get("SlurmdStartTime", "")
    return SlurmNode(
        name,
        fields.get("NodeAddr") or hostname or name,
        read_gres(fields.get("Gres", "")),
        read_state(fields.get("State", "")),
        fields.get("Reason", ""),
        hostname,
        _host(fields),
        all(map(_TIME.fullmatch, times)) and times[0] < times[1],
        tuple(filter(None, fields.get("Partitions", "").split(","))),
    )


def _host(fields: dict[str, str]) -> str:
    """Return the Kubernetes node.

    Slinky puts it in the comment, and Soperator in the instance ID.
    """
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(fields.get("Comment", ""), type=_SlinkyComment).node
    return fields.get("InstanceId", "")
