"""Finds the Slurm node that a host's name stands for."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from gpuvigil.core.model.inventory import Agent
from gpuvigil.formats.slurm.nodes import SlurmNode


class NodeNameResolver:
    """A name that fits several nodes resolves to none."""

    def __init__(self, records: Collection[SlurmNode]) -> None:
        self._by_host = _index(records, lambda it: [it.host])
        self._by_own = _index(records, lambda it: [it.name, it.hostname, it.address])

    def node_at(self, host: str) -> str | None:
        found = self._by_host.get(_short(host)) or self._by_own.get(_short(host), set())
        return next(iter(found)) if len(found) == 1 else None


def _index(
    records: Iterable[SlurmNode], names_of: Callable[[SlurmNode], list[str]]
) -> dict[str, set[str]]:
    index = defaultdict[str, set[str]](set)
    for record in records:
        for name in filter(None, names_of(record)):
            index[_short(name)].add(record.name)
    return index


def by_host_name(agent: Agent, record: SlurmNode) -> Agent:
    """Return the agent with its node's host name, which it signs with. NodeAddr can differ."""
    is_alias = agent.host == record.address.lower() and not _is_address(agent.host)
    return replace(agent, host=record.hostname) if is_alias and record.hostname else agent


def _is_address(name: str) -> bool:
    return ":" in name or name.replace(".", "").isdecimal()


def _short(name: str) -> str:
    return name if _is_address(name) else name.partition(".")[0].lower()
