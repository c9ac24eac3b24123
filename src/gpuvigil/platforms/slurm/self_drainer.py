"""Lets each node's health check drain its own node, within one budget for the fleet.

Slurm runs all health checks at the same moment, so each would count no drains and add its own. They
use a reservation as a lock: slurmctld refuses a second one with the same name, and ends it by
itself if the holder dies.
"""

import asyncio
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.policy import Policy
from gpuvigil.core.remediation.quarantine import MarkChange
from gpuvigil.core.remediation.quarantine_budget import quarantine_budget
from gpuvigil.formats.slurm.drain_reason import PREFIX, Author
from gpuvigil.formats.slurm.nodes import SlurmNode
from gpuvigil.platforms.slurm.drainer import SlurmDrainer
from gpuvigil.platforms.slurm.nodes import gpu_nodes, is_out_of_service, unavailability_of
from gpuvigil.platforms.slurm.scontrol import Scontrol, one_node

LOCK = "gpuvigil-turn"
# Longer than Slurm lets a health check live.
_LOCK_MINUTES = 2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0


class SelfDrainer(SlurmDrainer):
    """It reads the other nodes only when its own node must be drained."""

    def __init__(self, scontrol: Scontrol, name: str, policy: Policy) -> None:
        super().__init__(scontrol, Author.HEALTHCHECK)
        self._name = name
        self._policy = policy

    @property
    def is_out_of_service(self) -> bool:
        """Whether the node was out of service when Slurm was last asked."""
        record = self._scontrol.cached(self._name)
        return record is not None and is_out_of_service(record)

    async def _list(self) -> Mapping[str, SlurmNode]:
        if not (record := await self._scontrol.node(self._name)):
            raise PlatformError(f"Slurm has no node named {self._name}")
        return {self._name: record}

    async def _drain(self, name: str, faults: Sequence[Fault]) -> MarkChange:
        pause = _FIRST_PAUSE
        while not (refusal := await self._refusal()) and not await self._lock():
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
        if refusal:
            raise PlatformError(refusal)
        # After an error, let the lock expire: the drain request may still arrive.
        if refusal := await self._refusal():
            await self._unlock()
            raise PlatformError(refusal)
        change = await super()._drain(name, faults)
        await self._unlock()
        return change

    async def _refusal(self) -> str | None:
        records = await self._scontrol.nodes()
        if self._name in records and (blocker := self._blocker(records[self._name])):
            return blocker.detail
        nodes = (
            Node(it.name, unavailable=unavailability_of(it), partitions=it.partitions)
            for it in gpu_nodes(records.values()) or records.values()
        )
        budget = quarantine_budget(self._policy, [it for it in nodes if not it.is_excluded])
        held = {
            n for n, it in records.items() if "DRAIN" in it.state and it.reason.startswith(PREFIX)
        }
        refusal = budget.refusal(self._name, held - {self._name})
        return refusal.detail if refusal else None

    async def _lock(self) -> bool:
        """Take the lock. The reservation covers only this node, and stops no job."""
        try:
            await self._scontrol.run(
                *("create", "reservation", f"ReservationName={LOCK}"),
                *(f"Nodes={one_node(self._name)}", "Users=root", "Flags=IGNORE_JOBS,OVERLAP"),
                *("StartTime=now", f"Duration={_LOCK_MINUTES}"),
            )
        except PlatformError as error:
            if "Duplicate reservation name" in str(error):
                return False
            raise
        return True

    async def _unlock(self) -> None:
        with suppress(PlatformError):
            await self._scontrol.run("delete", f"ReservationName={LOCK}")
