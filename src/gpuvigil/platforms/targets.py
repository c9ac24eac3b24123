"""Builds an inventory from the exporters and saved pages that the user names."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from gpuvigil.clients.files import read_file
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import Exporter, Inventory, Node, SavedPage
from gpuvigil.core.model.labels import Labels
from gpuvigil.core.text import clipped, counted
from gpuvigil.formats.address import agent_beside, exporter_url
from gpuvigil.formats.metrics.page import MAX_GPUS
from gpuvigil.formats.metrics.saved_page import read_saved_page
from gpuvigil.formats.slurm.host_list import expanded
from gpuvigil.formats.target_groups import read_target_groups
from gpuvigil.formats.target_list import Entry, read_target_list
from gpuvigil.formats.text import MAX_BYTES, UnreadableError, decode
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
    labels: Labels = ()
    is_named: bool = False


@dataclass(frozen=True)
class TargetList:
    title: str
    data: bytes
    is_remote: bool = False
    """It comes from a server or a program, so it must be JSON and may not name our files."""


def target_inventory(
    arguments: Sequence[str], lists: Sequence[TargetList], defaults: TargetDefaults, stdin: BinaryIO
) -> tuple[Inventory, set[str]]:
    """Return the inventory, and the titles of the lists that have a target."""
    typed = (_Target(it, _locate(it, defaults)) for each in arguments for it in _with_ranges(each))
    targets: dict[str | Path, _Target] = {}
    filled = set()
    for target in chain(typed, *(_listed(it, defaults) for it in lists)):
        targets[target.place] = _merge(target, targets.get(target.place, target))
        filled.add(target.list_name or "")
        if len(targets) > MAX_TARGETS:
            raise InputError(f"there are more targets than the limit of {MAX_TARGETS:,}")

    names = Counter(target.name for target in targets.values())
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"two targets with different addresses are named {twice[0]}")
    nodes = tuple(_node(target, defaults, stdin) for target in targets.values())
    saved = sum(isinstance(node.source, SavedPage) for node in nodes)
    kinds = {"live target": len(nodes) - saved, "saved page": saved}
    given = " and ".join(counted(count, kind) for kind, count in kinds.items() if count)
    return Inventory("targets", given or "an empty list of targets", nodes, is_a_list=True), filled


def _listed(source: TargetList, defaults: TargetDefaults) -> Iterator[_Target]:
    try:
        groups = read_target_groups(decode(source.data))
        if groups is None and source.is_remote:
            raise UnreadableError("it is not JSON in the format of http_sd or Ansible")
        for entry in read_target_list(source.data) if groups is None else groups:
            try:
                yield from _targets_of(entry, source.title, defaults, groups is None)
            except InputError as error:
                where = f"line {entry.line}" if entry.line else clipped(entry.name or entry.target)
                raise InputError(f"{source.title}, {where}: {clipped(str(error), 300)}") from None
    except UnreadableError as error:
        raise InputError(f"{source.title} is not a list of targets: {error}") from None


def _targets_of(
    entry: Entry, title: str, defaults: TargetDefaults, is_plain: bool
) -> Iterator[_Target]:
    if entry.target == STANDARD_INPUT or entry.target.startswith("@"):
        raise InputError("a list can name neither another list nor standard input")
    if entry.gpus is not None and not 1 <= entry.gpus <= MAX_GPUS:
        raise InputError(f"a count of GPUs is 1 to {MAX_GPUS}; a port follows a colon")
    if is_plain:
        for each in _with_ranges(entry.target):
            yield _Target(each, _locate(each, defaults, False), entry.gpus, title)
        return
    url = exporter_url(entry.target, entry.scheme or defaults.scheme, entry.port or defaults.port)
    if entry.path:
        url = urlsplit(url)._replace(path=entry.path).geturl()
    name = entry.name or entry.target
    yield _Target(name, url, entry.gpus, title, entry.labels, is_named=bool(entry.name))


def _with_ranges(target: str) -> list[str]:
    """Expand a host range: `gpu[01-04]:9500` is four targets."""
    found = _HOST_RANGE.fullmatch(target)
    if not found or os.path.exists(target):  # noqa: PTH110
        return [target]
    return [f"{found[1] or ''}{host}{found[3] or ''}" for host in expanded(found[2])]


def user_path(name: str) -> Path:
    # The shell does not expand a tilde after @ or inside a list. Path.expanduser can raise.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _locate(name: str, defaults: TargetDefaults, prefer_file: bool = True) -> str | Path:
    """Return a target's URL or path. In a list, a host name wins over a file of the same name."""
    if name == STANDARD_INPUT:
        return name
    if name and "://" not in name and (prefer_file or _looks_like_a_file(name)):
        path = user_path(name)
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
    if one.is_named and other.is_named and one.name != other.name:
        raise InputError(f"{other.name} and {one.name} have the same address, {one.place}")
    name = min(one, other, key=lambda it: (not it.is_named, it.name)).name
    labels = tuple(dict.fromkeys((*other.labels, *one.labels)))
    is_named = one.is_named or other.is_named
    return replace(one if one.gpus else other, name=name, labels=labels, is_named=is_named)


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
    return Node(
        target.name,
        source,
        gpus,
        stated_by,
        # A list can give a name to another host.
        machine=str(target.place) if target.is_named else "",
        count_is_stated=bool(gpus),
        agent=agent,
        labels=target.labels,
    )


def _read(place: str | Path, stdin: BinaryIO) -> bytes:
    return read_file(place) if isinstance(place, Path) else stdin.read(MAX_BYTES + 1)
