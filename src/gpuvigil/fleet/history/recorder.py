"""Keeps the incidents and the timeline in step with what a watch knows of its nodes."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gpuvigil.core.history.incident import WHOLE_FLEET, Action
from gpuvigil.core.history.incident_log import IncidentLog
from gpuvigil.core.history.node_incidents import (
    NOT_FOUND,
    answering,
    current_incidents,
    ending_of,
    of_findings,
)
from gpuvigil.core.history.timeline import GpuCounts, Timeline, gpu_counts
from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.findings import Code
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.text import clipped
from gpuvigil.fleet.turns import AT_A_TIME
from gpuvigil.fleet.watch import Watch

# A new fault is marked first, and recorded after that.
_AFTER_THE_MARK = 0.25
_LONGEST_START = 300.0
_LEAST_GAP = 30.0
_LONGEST_DETAIL = 200


class HistoryRecorder:
    """It compares states and not events, so another watch can go on from the stored history."""

    def __init__(
        self, watch: Watch, isolator: Isolator | None, interval: float, clock: Callable[[], float]
    ) -> None:
        self._isolator = isolator
        self.log, self.timeline = IncidentLog(), Timeline()
        self.on_change: list[Callable[[], None]] = []
        self._is_on = False
        self._watch, self._interval, self._clock = watch, interval, clock
        self._uptime = asyncio.get_running_loop().time
        self._started = self._uptime()
        self._news = asyncio.Event()
        self._changed: dict[str, float] = {}
        """The time of each node's first event that is not recorded yet."""
        self._actions: list[tuple[str, Action]] = []
        self._recorded_at: float | None = None

    @property
    def is_on(self) -> bool:
        return self._is_on

    def switch(self, is_on: bool) -> None:
        if is_on != self._is_on:
            self._is_on, self._recorded_at = is_on, None
            self.record()

    def adopt(self, log: IncidentLog, timeline: Timeline | None) -> None:
        """Go on from a stored history. Incidents that could not be stored yet are added to it."""
        own = self.log
        log.add_missing(own.incidents[it] for it in sorted(own.unsaved & own.incidents.keys()))
        self.log = log
        if timeline:
            self.timeline, self._recorded_at = timeline, None

    def note(self, event: Event) -> None:
        """It is called before a fault is marked, so it only notes what to look at."""
        if event.event is EventType.AFFECTED:
            return
        node, now = event.node or WHOLE_FLEET, self._now()
        if event.action:
            action = Action(now, str(event.action), clipped(event.detail, _LONGEST_DETAIL))
            self._actions.append((node, action))
        self._changed.setdefault(node, now)
        self._news.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    while await self._news.wait():
                        await asyncio.sleep(_AFTER_THE_MARK)
                        self.record(only_changed=True)
            if self._changed:
                await asyncio.sleep(_AFTER_THE_MARK)
            for _ in self._record_in_turns():
                await asyncio.sleep(0)

    def note_time(self) -> None:
        """Count the seconds since all nodes were last recorded as watched."""
        if self._is_continued(now := self._clock()):
            self.timeline.note_watched(now, is_continued=True)

    def record(self, only_changed: bool = False) -> None:
        deque(self._record_in_turns(only_changed), maxlen=0)

    def _record_in_turns(self, only_changed: bool = False) -> Iterator[None]:
        """It yields where other tasks may run."""
        self._news.clear()
        if not self._is_on:
            # A new leader acts before it has read the history.
            self._changed, self._actions = {}, self._actions[-100:]
            return
        nodes, now = self._watch.nodes, self._now()
        changed, self._changed = self._changed, {}
        actions, self._actions = self._actions, []
        troubled = (
            () if only_changed else (name for name, it in nodes.states.items() if _has_problems(it))
        )
        names = dict.fromkeys(
            (*changed, *troubled, *(() if only_changed else (WHOLE_FLEET, *self.log.open)))
        )
        for done, name in enumerate(names, 1):
            self._record_incidents(name, changed.get(name, now))
            if not done % AT_A_TIME:
                yield
        log = self.log
        for name, action in actions:
            log.note_action(name, action)
        log.trim()
        if not only_changed:
            yield from self._record_gpu_time(now)
        elif self._recorded_at is not None:
            for name in changed.keys() & nodes.states.keys():
                self._count(nodes.states[name], changed[name])
        if log.unsaved or log.open:
            self.announce_change()

    def announce_change(self) -> None:
        for call in self.on_change:
            call()

    def _record_incidents(self, name: str, now: float) -> None:
        nodes, state = self._watch.nodes, self._watch.nodes.states.get(name)
        if state:
            found = current_incidents(state, now, self._uptime() - (self._now() - now))
            found = [
                replace(it, pool=self._pool_of(state), start=round(it.start, 3)) for it in found
            ]
            ending = partial(ending_of, state, nodes.ledger)
        elif name == WHOLE_FLEET:
            found = [*of_findings(name, self._watch.reporter.announced, now)]
            ending = partial(_if, nodes.sweeps > 1, NOT_FOUND)
        else:
            found, ending = [], partial(_if, nodes.has_every_node, "the node has left the fleet")
        for incident in found:
            self.log.note_found(incident, now)
        self.log.end_others(name, found, ending, now)

    def _record_gpu_time(self, now: float) -> Iterator[None]:
        nodes, timeline, last = self._watch.nodes, self.timeline, self._recorded_at
        if not self._watch.scheduler.is_alive or (last is None and self._is_starting()):
            self._recorded_at = None
            return
        timeline.note_watched(now, self._is_continued(now))
        self._recorded_at = now
        for done, state in enumerate([*nodes.states.values()], 1):
            self._count(state, now)
            if not done % AT_A_TIME:
                yield
        for name in timeline.nodes.keys() - nodes.states.keys():
            span = timeline.nodes[name][-1]
            unknown = GpuCounts(0 if nodes.has_every_node else span.counts.gpus)
            timeline.note(name, unknown, span.pool, now)
        timeline.trim()

    def _count(self, state: NodeState, now: float) -> None:
        name, counts = state.node.name, GpuCounts(state.node.expected or 0)
        if state.debounced:
            incidents = self.log.open_on(name) if name in self.log.open else ()
            is_held = bool(incidents and self._isolator and self._isolator.holds_whole(name))
            counts = gpu_counts(state.debounced.shown, incidents, answering(state), is_held)
        self.timeline.note(name, counts, self._pool_of(state), now)

    def _is_continued(self, now: float) -> bool:
        """A process that was stopped or suspended has not watched."""
        last = self._recorded_at
        return last is not None and now - last <= max(3 * self._interval, _LEAST_GAP)

    def _is_starting(self) -> bool:
        """The start is one gap for the fleet. Two changes for each node would fill the timeline."""
        nodes = self._watch.nodes
        return self._uptime() - self._started < _LONGEST_START and (
            nodes.sweeps < 2
            or any(
                not it.debounced or Code.UNDECIDED in it.debounced.shown.problems
                for it in nodes.states.values()
            )
        )

    def _pool_of(self, state: NodeState) -> str:
        pool = self._watch.nodes.policy.pool_of(state.node)
        return pool.name if pool else ""

    def _now(self) -> float:
        return round(self._clock(), 3)


def _has_problems(state: NodeState) -> bool:
    return bool(state.has_problems or state.node_faults.tracked_faults or state.judgement.found)


def _if(is_known: bool, ending: str, _: object) -> str | None:
    return ending if is_known else None
