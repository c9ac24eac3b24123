"""A simulated slurmctld that only lists its nodes."""

from collections.abc import Iterable, Mapping

from gpuvigil.formats.slurm.gres import Gres
from gpuvigil.formats.slurm.nodes import SlurmNode


class SimSlurm:
    def __init__(self, records: Iterable[SlurmNode]) -> None:
        self.records = {record.name: record for record in records}

    async def nodes(self) -> Mapping[str, SlurmNode]:
        return self.records

    async def node(self, name: str) -> SlurmNode | None:
        return self.records.get(name)


def idle_node(name: str, gpus: int = 8, host: str = "") -> SlurmNode:
    return SlurmNode(name, "127.0.0.1", Gres(gpus), frozenset({"IDLE"}), host=host)
