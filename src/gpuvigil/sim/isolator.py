"""A simulated scheduler that keeps taints in memory."""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field

from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.remediation.quarantine import IsolationState, MarkChange


@dataclass
class SimIsolator(Isolator):
    nodes: Collection[str]
    tainted: dict[str, dict[str, Fault]] = field(default_factory=dict)
    """The faults by node and device key."""

    async def isolation_state(self) -> IsolationState:
        marked = {node: tuple(faults.values()) for node, faults in self.tainted.items() if faults}
        return IsolationState(dict.fromkeys(self.nodes, ""), marked=marked)

    def marks(self) -> dict[str, list[str]]:
        return {node: [*faults] for node, faults in self.tainted.items() if faults}

    def holds_whole(self, node: str) -> bool:
        return False

    async def reconcile(
        self, node: str, faults: Sequence[Fault], whole: bool = False
    ) -> AsyncIterator[MarkChange]:
        before = self.tainted.get(node, {})
        after = self.tainted[node] = {fault.device_key: fault for fault in faults}
        for device_key in after.keys() - before.keys():
            yield MarkChange(
                "taint", device_key, "tainted one GPU with NoSchedule", after[device_key]
            )
        for device_key in before.keys() - after.keys():
            yield MarkChange("untaint", device_key, "removed the taint", before[device_key])
