"""A scheduler's marks, kept in memory."""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field

from gpuvigil.core.interfaces import Marker
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.remediation.quarantine import Change, Survey


@dataclass
class SimMarker(Marker):
    nodes: Collection[str]
    tainted: dict[str, dict[str, Fault]] = field(default_factory=dict)
    """By node, and by the fault's place."""

    async def survey(self) -> Survey:
        marked = {node: tuple(faults.values()) for node, faults in self.tainted.items() if faults}
        return Survey(dict.fromkeys(self.nodes, ""), marked=marked)

    def marks(self) -> dict[str, list[str]]:
        return {node: [*faults] for node, faults in self.tainted.items() if faults}

    async def settle(self, node: str, faults: Sequence[Fault]) -> AsyncIterator[Change]:
        before = self.tainted.get(node, {})
        after = self.tainted[node] = {fault.place: fault for fault in faults}
        for place in after.keys() - before.keys():
            yield Change("taint", place, "tainted one GPU with NoSchedule", after[place])
        for place in before.keys() - after.keys():
            yield Change("untaint", place, "lifted the taint", before[place])
