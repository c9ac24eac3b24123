"""Parses Slurm's Gres, such as `gpu:h100:8(S:0-1),shard:64`."""

import re

from msgspec import Struct

_BRACKETS = re.compile(r"\([^)]*\)")
_COUNT = re.compile(r"([0-9]{1,9})([KMG]?)", re.IGNORECASE)
_MIG_PROFILE = re.compile(r"[0-9]g[._][0-9]+gb", re.IGNORECASE)
# Match by GPU model, because "amd" or "intel" in a type can mean the host's CPU.
_OTHER_VENDOR = re.compile(
    r"(?:^|[_.-])(?:instinct|radeon|mi[0-9]{2,3}[a-z]?|gfx[0-9a-f]+|pvc|gaudi[0-9]?)"
    r"(?:$|[_.-])",
    re.IGNORECASE,
)


class Gres(Struct, frozen=True):
    gpus: int = 0
    """Whole GPUs."""
    mig_devices: int = 0
    """Slurm lists these as GPUs too, and does not say how many physical GPUs they use."""
    is_shared: bool = False
    """There are shards or MPS, so there is a GPU."""

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpus or self.mig_devices or self.is_shared)


def read_gres(text: str) -> Gres:
    gpus, mig_devices, is_shared = 0, 0, False
    # Sockets and indexes are in brackets, with their own commas and colons.
    for item in _BRACKETS.sub("", text).split(","):
        name, *details = item.strip().split(":")
        count = _count(details[-1]) if details else 1
        if details and _OTHER_VENDOR.search(details[0]):
            continue
        if name == "gpu" and _MIG_PROFILE.search(item):
            mig_devices += count
        elif name == "gpu":
            gpus += count
        elif name in ("shard", "mps") and count:
            is_shared = True
    return Gres(gpus, mig_devices, is_shared)


def _count(text: str) -> int:
    """Parse a count. Anything else is a type name, and means 1."""
    match = _COUNT.fullmatch(text)
    return int(match[1]) << 10 * " KMG".index(match[2].upper() or " ") if match else 1
