"""Parses which jobs ran on a node, and which of its GPUs each one has."""

import re
from contextlib import suppress

from gpuvigil.core.errors import InputError
from gpuvigil.formats.slurm.host_list import expanded

SQUEUE_FORMAT = "%A %i %S %e"
"""With SLURM_TIME_FORMAT=%s, the times are Unix times. A running job's end is in the future."""

_JOB = re.compile(r"^(\d{1,12}) ([\d_+]{1,32}) (\S+) (\S+)$", re.MULTILINE | re.ASCII)
_ASKS_FOR_GPUS = re.compile(r"(?:^|\s)\w*(?:Tres\w+|TRES|GRES)=\S*\b(?:gpu|shard|mps)\b")
_DETAIL = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", re.MULTILINE)
_INDEXES = re.compile(r"(?:^|,)gpu\b[^(,]*\(IDX:([\d,-]+)\)", re.ASCII)
_RANGE = re.compile(r"\b(\d{1,3})(?:-(\d{1,3}))?\b")


def jobs_between(squeue: str, since: float, until: float) -> dict[str, str]:
    """Return the jobs that ran in that time: the id that users know, by the unique id."""
    return {
        number: name
        for number, name, start, end in _JOB.findall(squeue)
        if _time(start, until) <= until and _time(end, since) >= since
    }


def _time(text: str, if_unknown: float) -> float:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else if_unknown


def gres_indexes(job: str, node: str) -> frozenset[int] | None:
    """Read `scontrol --details show job`. None for a job with no GPU, and empty if unknown."""
    for nodes, gres in _DETAIL.findall(job):
        with suppress(InputError):
            if node in expanded(nodes) and (lists := _INDEXES.findall(gres)):
                ranges = _RANGE.findall(",".join(lists))
                return frozenset(
                    it for low, high in ranges for it in range(int(low), int(high or low) + 1)
                )
    return frozenset() if _ASKS_FOR_GPUS.search(job) else None
