"""Simulated pods: each node has one on its first four GPUs, and one on the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.workloads import ScheduledWorkload
from gpuvigil.sim.host import SimHost


@dataclass
class SimWorkloads:
    hosts: Mapping[str, SimHost]
    told: list[Incident] = field(default_factory=list)

    async def workloads_on(self, node: str, since: float) -> list[ScheduledWorkload]:
        uuids = [gpu.uuid for gpu in self.hosts[node].gpus]
        pods = {"team-a/serve": uuids[:4], "team-b/train": uuids[4:]}
        return [
            ScheduledWorkload(f"{name}-{node}", uuids=frozenset(own))
            for name, own in pods.items()
            if own
        ]

    async def tell_owners(self, fault: Incident, scheduled: Sequence[ScheduledWorkload]) -> None:
        self.told.append(fault)
