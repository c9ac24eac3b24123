"""Simulated steps of a remediation, on hosts with simulated agents."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuvigil.core.interfaces import Remediator
from gpuvigil.core.model.remediation import Remediation, Wait
from gpuvigil.core.remediation.machine import SUCCEEDED, Progress, running
from gpuvigil.sim.agent import SimAgent


@dataclass
class SimRemediator(Remediator):
    agents: Mapping[str, SimAgent]
    boot_time: float = 0.5
    obstacles: dict[str, Wait] = field(default_factory=dict)

    async def obstacle(self, node: str) -> Wait | None:
        return self.obstacles.get(node)

    async def drain(self, it: Remediation, evicts_jobs: bool) -> Progress:
        return SUCCEEDED

    async def reboot(self, it: Remediation, is_first: bool) -> Progress:
        if is_first:
            asyncio.get_running_loop().call_later(self.boot_time, self.agents[it.node].reboot)
        return running("boot", "the boot ID has not changed yet")
