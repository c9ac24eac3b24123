"""Looks up the pods or jobs that each hardware incident has affected, and tells their owners."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import FAULT, HARDWARE, Incident
from gpuvigil.core.history.workloads import GpuUse, ScheduledWorkload, affected, gpu_use, merged
from gpuvigil.core.interfaces import WorkloadSource
from gpuvigil.core.model.events import Emit, Event, EventType
from gpuvigil.core.text import clipped, span
from gpuvigil.fleet.history.recorder import HistoryRecorder
from gpuvigil.fleet.nodes import FleetNodes

_AT_A_TIME = 2
_LATE = 60.0
_PAUSES = (2.0, 10.0)
_NO_SOURCE = "there is no scheduler to ask, and the exporter names no pod or job"


class WorkloadLookup:
    def __init__(
        self,
        recorder: HistoryRecorder,
        nodes: FleetNodes,
        source: WorkloadSource | None,
        emit: Emit,
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock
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
                    time = it.lookup_time if it.kind in HARDWARE else None
                    state = self._nodes.states.get(it.node)
                    if time is None or it.number in self._running or not (state and state.context):
                        continue
                    self._running.add(it.number)
                    tasks.create_task(self._look_up(it, time, gpu_use(state)))

    async def _look_up(self, incident: Incident, time: float, use: GpuUse) -> None:
        delay = self._clock() - time
        scheduled, error = await self._scheduled(incident, time)
        self._running.discard(incident.number)
        log = self._recorder.log
        known = log.incidents.get(incident.number)
        if not (known and known.node == incident.node and known.start == incident.start):
            return
        error = error if self._source or use.labelled else _NO_SOURCE
        if delay > _LATE:
            # The page names the workloads of now, and only the scheduler knows when they began.
            names = {it.name for it in scheduled}
            use = replace(use, labelled={it: use.labelled[it] for it in names & {*use.labelled}})
            error = error or f"they were looked up {span(delay)} after it happened"
        workloads = affected(known.gpu, use, scheduled)
        current = replace(
            known,
            workloads=merged(known.workloads or (), workloads),
            workloads_error=known.workloads_error or error,
            repeated=None if known.repeated == time else known.repeated,
        )
        log.put(current)
        self._recorder.announce_change()
        if known.workloads is not None and {*workloads} <= {*known.workloads}:
            return
        if current.affected:
            detail = f"{current.described}; affected: {current.affected}"
            told = tuple(it.name for it in workloads)
            self._emit(
                Event(EventType.AFFECTED, current.node, current.code, detail, workloads=told)
            )
        if self._source and current.kind == FAULT:
            async with self._slots[FAULT]:
                await self._source.tell_owners(current, scheduled)

    async def _scheduled(
        self, incident: Incident, time: float
    ) -> tuple[Sequence[ScheduledWorkload], str]:
        """Return the workloads, or why they are unknown."""
        pauses = iter(_PAUSES)
        while self._source:
            try:
                async with self._slots[incident.kind]:
                    return await self._source.workloads_on(incident.node, time), ""
            except PlatformError as error:
                if (pause := next(pauses, None)) is None:
                    return (), clipped(str(error), 200)
            await asyncio.sleep(pause)
        return (), ""
