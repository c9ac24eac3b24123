"""Parses dcgm-exporter's `--devices`, which selects the GPUs and MIG instances to serve."""

import re

from msgspec import Struct

from gpuvigil.core.errors import InputError

_PART = re.compile(r"([fgi])(?::(\d{1,3}(?:-\d{1,3})?(?:,\d{1,3}(?:-\d{1,3})?)*))?")


class Devices(Struct, frozen=True):
    flexible: bool = True
    """Serve a GPU's instances if it has any, else the GPU."""
    gpus: bool = False
    only_gpus: frozenset[int] | None = None
    instances: bool = False
    names_instances: bool = False

    @property
    def is_restricted(self) -> bool:
        return not self.flexible and (not self.gpus or self.only_gpus is not None)

    def shows_gpu(self, index: int, has_instances: bool) -> bool:
        chosen = self.gpus and (self.only_gpus is None or index in self.only_gpus)
        return chosen or (self.flexible and not has_instances)


def parse_devices(text: str) -> Devices:
    """Parse the option. Raises InputError."""
    parts = [_PART.fullmatch(part) for part in text.replace(" ", "").split("+")]
    ids = {part[1]: part[2] for part in parts if part}
    if not all(parts) or ids.get("f"):
        raise InputError(f"{text!r} is none of f, g, i, g+i, or g with indexes as in g:0,2-4")
    ranges = [[*map(int, it.split("-"))] for it in (ids.get("g") or "").split(",") if it]
    only = frozenset(index for ends in ranges for index in range(ends[0], ends[-1] + 1))
    return Devices("f" in ids, "g" in ids, only if ranges else None, "i" in ids, bool(ids.get("i")))
