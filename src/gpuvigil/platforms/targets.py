"""Builds an inventory from the exporters and saved pages that the user names."""

import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from gpuvigil.clients.files import read_file
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import Exporter, Inventory, Node, SavedPage
from gpuvigil.core.text import clipped, counted
from gpuvigil.formats.address import agent_beside, exporter_url
from gpuvigil.formats.metrics.page import MAX_GPUS
from gpuvigil.formats.metrics.saved_page import read_saved_page
from gpuvigil.formats.slurm.host_list import expanded
from gpuvigil.formats.target_list import read_target_list
from gpuvigil.formats.text import MAX_BYTES, UnreadableError
from gpuvigil.platforms.direct import TargetDefaults

MAX_TARGETS = 20_000
STANDARD_INPUT = "-"

_FILE_ENDINGS = (".prom", ".txt", ".gz", ".log", ".out", ".metrics", ".csv", ".json", ".html")
_HOST_RANGE = re.compile(r"(https?://)?(\w[^\s:/@\[]*+\[[^\s:/@]++)([:/]\S*)?")


@dataclass(frozen=True)
class _Target:
    name: str
    place: str | Path
    """A canonical URL, a resolved path, or standard input. It is equal for duplicates."""
    gpus: int | None = None
    list_name: str | None = None


def configured_targets(arguments: Sequence[str], config: Config, scheme: str) -> Inventory:
    """Return the inventory of these targets, with the defaults that the settings give."""
    scrape = config.scrape
    defaults = TargetDefaults(
        scheme, scrape.exporter_port, config.platform.expect_gpus, scrape.agent_port
    )
    stdin = sys.stdin.buffer if sys.stdin else io.BytesIO()
    inventory = target_inventory(arguments, defaults, stdin)
    saved = [node.name for node in inventory.nodes if isinstance(node.source, SavedPage)]
    if saved and config.command != "audit":
        raise InputError(f"{saved[0]} is a saved page, which only `gpuvigil audit` can read")
    return inventory


def target_inventory(
    arguments: Sequence[str], defaults: TargetDefaults, stdin: BinaryIO
) -> Inventory:
    if STANDARD_INPUT in arguments and f"@{STANDARD_INPUT}" in arguments:
        raise InputError("standard input cannot be both a page and a list of targets")
    targets: dict[str | Path, _Target] = {}
    for argument in dict.fromkeys(arguments):
        if argument.startswith("@"):
            named = _listed(argument[1:], defaults, stdin)
        else:
            named = (_Target(it, _locate(it, defaults)) for it in _with_ranges(argument))
        for target in named:
            targets[target.place] = _merge(target, targets.get(target.place, target))
            if len(targets) > MAX_TARGETS:
                raise InputError(f"there are more targets than the limit of {MAX_TARGETS:,}")
    nodes = tuple(_node(target, defaults, stdin) for target in targets.values())
    saved = sum(isinstance(node.source, SavedPage) for node in nodes)
    kinds = {"live target": len(nodes) - saved, "saved page": saved}
    given = " and ".join(counted(count, kind) for kind, count in kinds.items() if count)
    return Inventory("targets", given or "an empty list of targets", nodes)


def _listed(name: str, defaults: TargetDefaults, stdin: BinaryIO) -> Iterator[_Target]:
    if not name:
        raise InputError("@ needs the name of a file right after it")
    try:
        for entry in read_target_list(
            _read(name if name == STANDARD_INPUT else _path(name), stdin)
        ):
            try:
                if entry.target == STANDARD_INPUT or entry.target.startswith("@"):
                    raise InputError("a list can name neither another list nor standard input")
                if entry.gpus is not None and not 1 <= entry.gpus <= MAX_GPUS:
                    raise InputError(f"a count of GPUs is 1 to {MAX_GPUS}; a port follows a colon")
                for each in _with_ranges(entry.target):
                    yield _Target(each, _locate(each, defaults, False), entry.gpus, name)
            except InputError as error:
                raise InputError(f"{name}, line {entry.line}: {clipped(str(error), 300)}") from None
    except UnreadableError as error:
        raise InputError(f"{name} is not a list of targets: {error}") from None


def _with_ranges(target: str) -> list[str]:
    """Expand a host range: `gpu[01-04]:9500` is four targets."""
    found = _HOST_RANGE.fullmatch(target)
    if not found or os.path.exists(target):  # noqa: PTH110
        return [target]
    return [f"{found[1] or ''}{host}{found[3] or ''}" for host in expanded(found[2])]


def _path(name: str) -> Path:
    # The shell does not expand a tilde after @ or inside a list. Path.expanduser can raise.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _locate(name: str, defaults: TargetDefaults, prefer_file: bool = True) -> str | Path:
    """Return a target's URL or path. In a list, a host name wins over a file of the same name."""
    if name == STANDARD_INPUT:
        return name
    if name and "://" not in name and (prefer_file or _looks_like_a_file(name)):
        path = _path(name)
        # Unlike Path's methods, these return False for a name that is too long or has a NUL.
        if os.path.isdir(path):  # noqa: PTH112
            raise InputError(f"{name} is a folder: name the pages in it, or add a port for a host")
        if os.path.exists(path):  # noqa: PTH110
            return path.resolve() if path.is_file() else path
        if _looks_like_a_file(name):
            raise InputError(f"cannot read {name}: No such file or directory")
    return exporter_url(name, defaults.scheme, defaults.port)


def _looks_like_a_file(name: str) -> bool:
    host, slash, path = name.partition("/")
    if ":" in host or "@" in host:
        return False
    if slash:
        return host in ("", ".", "..", "~") or path.strip("/") not in ("", "metrics")
    return name.lower().endswith(_FILE_ENDINGS)


def _merge(one: _Target, other: _Target) -> _Target:
    if one.gpus and other.gpus and one.gpus != other.gpus:
        raise InputError(f"{one.name} is listed with {other.gpus} GPUs and again with {one.gpus}")
    return replace(one if one.gpus else other, name=min(one.name, other.name))


def _node(target: _Target, defaults: TargetDefaults, stdin: BinaryIO) -> Node:
    source: Exporter | SavedPage
    agent = None
    if isinstance(target.place, Path) or target.place == STANDARD_INPUT:
        source = SavedPage(read_saved_page(_read(target.place, stdin)))
    else:
        source = Exporter(target.place)
        agent = agent_beside(target.place, defaults.agent_port)
    gpus = target.gpus or defaults.gpus
    stated_by = f"@{target.list_name}" if target.gpus else "--expect-gpus" if gpus else None
    return Node(target.name, source, gpus, stated_by, count_is_stated=bool(gpus), agent=agent)


def _read(place: str | Path, stdin: BinaryIO) -> bytes:
    return read_file(place) if isinstance(place, Path) else stdin.read(MAX_BYTES + 1)
