"""Looks up the pods or jobs that each hardware incident has affected, and tells their owners."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import FAULT, HARDWARE, Incident
from gpuvigil.core.history.workloads import GpuUse, ScheduledWorkload, affected, gpu_use
from gpuvigil.core.interfaces import WorkloadSource
from gpuvigil.core.model.events import Emit, Event, EventType
from gpuvigil.core.text import clipped
from gpuvigil.fleet.history.recorder import HistoryRecorder
from gpuvigil.fleet.nodes import FleetNodes

_AT_A_TIME = 2
_PAUSES = (2.0, 10.0)
_NO_SOURCE = "there is no scheduler to ask, and the exporter names no pod or job"


class WorkloadLookup:
    def __init__(
        self,
        recorder: HistoryRecorder,
        nodes: FleetNodes,
        source: WorkloadSource | None,
        emit: Emit,
    ) -> None:
        self._recorder, self._nodes, self._source, self._emit = recorder, nodes, source, emit
        self._changed = asyncio.Event()
        self._running: set[int] = set()
        # Many degraded nodes must not delay the lookup for a fault.
        self._slots = {kind: asyncio.Semaphore(_AT_A_TIME) for kind in HARDWARE}
        recorder.on_change.append(self._changed.set)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while await self._changed.wait():
                self._changed.clear()
                log = self._recorder.log
                for it in (it for node in log.open for it in log.open_on(node)):
                    is_due = it.kind in HARDWARE and it.workloads is None
                    state = self._nodes.states.get(it.node)
                    if is_due and state and state.context and it.number not in self._running:
                        self._running.add(it.number)
                        tasks.create_task(self._look_up(it, gpu_use(state)))

    async def _look_up(self, incident: Incident, use: GpuUse) -> None:
        scheduled, error = await self._scheduled(incident)
        self._running.discard(incident.number)
        log = self._recorder.log
        current = log.incidents.get(incident.number)
        if not (current and current.node == incident.node and current.start == incident.start):
            return
        workloads = affected(current.gpu, use, scheduled)
        error = error if self._source or use.labelled else _NO_SOURCE
        log.put(current := replace(current, workloads=workloads, workloads_error=error))
        self._recorder.announce_change()
        if current.affected:
            detail = f"{current.described}; affected: {current.affected}"
            names = tuple(it.name for it in workloads)
            self._emit(
                Event(EventType.AFFECTED, current.node, current.code, detail, workloads=names)
            )
        if self._source and current.kind == FAULT:
            async with self._slots[FAULT]:
                await self._source.tell_owners(current, scheduled)

    async def _scheduled(self, incident: Incident) -> tuple[Sequence[ScheduledWorkload], str]:
        """Return the workloads, or why they are unknown."""
        pauses = iter(_PAUSES)
        while self._source:
            try:
                async with self._slots[incident.kind]:
                    return await self._source.workloads_on(incident.node, incident.start), ""
            except PlatformError as error:
                if (pause := next(pauses, None)) is None:
                    return (), clipped(str(error), 200)
            await asyncio.sleep(pause)
        return (), ""
