"""Writes a watch's history beside the ledger. A failure here delays and blocks no action."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.incident_log import IncidentLog
from gpuvigil.core.history.stored import VERSION, Head, History, Writer, may_write
from gpuvigil.core.interfaces import Store
from gpuvigil.fleet.history.recorder import HistoryRecorder
from gpuvigil.fleet.nodes import FleetNodes
from gpuvigil.storage.history_json import (
    HEAD,
    PARTS,
    load_head,
    load_history,
    packed_head,
    packed_part,
    part_of,
)

log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_SWEEPS_PER_WRITE = 4
_NODES_PER_SECOND = 1000
_LEAST_EXPIRY = 15.0
_LAST_WRITE = 2.0
_READ_AGAIN = 5.0
# Someone may have deleted a part.
_WRITE_ALL = 900.0


class HistoryWriter:
    """`is_ours` says whether this replica may write. `acts` says that it has a lease for that."""

    def __init__(
        self,
        recorder: HistoryRecorder,
        nodes: FleetNodes,
        store: Store,
        clock: Callable[[], float],
        interval: float,
        is_ours: Callable[[], bool],
        acts: bool,
    ) -> None:
        self.trouble = ""
        """Why the history cannot be written."""
        self._recorder, self._nodes, self._store, self._clock = recorder, nodes, store, clock
        self._is_ours, self._acts = is_ours, acts
        self._pause = min(_SWEEPS_PER_WRITE * interval, _LONGEST_PAUSE)
        self._id = secrets.token_hex(8)
        self._is_new, self._is_writer = True, False
        self._began, self._all_written = math.inf, -math.inf
        self._adopted: float | None = None
        """The time of the other watch's head that this watch has gone on from."""
        self._parts: set[int] = set()
        self._changed = asyncio.Event()
        self._stored, self._read_at = History(), -math.inf
        self._reading = asyncio.Lock()
        recorder.on_change.append(self._note_change)

    def open_on(self, node: str) -> list[Incident]:
        return self._recorder.log.open_on(node) if self._recorder.is_on else []

    async def history(self) -> History:
        """Return this watch's own history if it records one, and else the stored one."""
        if self._recorder.is_on:
            incidents = tuple(self._recorder.log.incidents.values())
            problems = (f"the history is not stored: {self.trouble}",) if self.trouble else ()
            # A thread reads it while the recorder goes on.
            head = self._head(self._writer())
            return History(replace(head, timeline=head.timeline.copy()), incidents, problems)
        async with self._reading:
            if (now := self._clock()) - self._read_at > _READ_AGAIN:
                self._stored, self._read_at = await load_history(self._store, now), now
        return self._stored

    async def run(self) -> None:
        # The ledger's clock is set only when the ledger is first read.
        self._began = self._clock()
        try:
            while True:
                self._changed.clear()
                await self._sync()
                size = len(self._nodes.states)
                await asyncio.sleep(pause := max(_SHORTEST_PAUSE, size / _NODES_PER_SECOND))
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._pause - pause if self._is_ours() else 0):
                        await self._changed.wait()
        finally:
            if self._is_writer:
                with suppress(PlatformError, TimeoutError):
                    async with asyncio.timeout(_LAST_WRITE):
                        await self._hand_over()

    def _note_change(self) -> None:
        if self._recorder.log.unsaved:
            self._changed.set()

    async def _sync(self) -> None:
        try:
            self._is_writer = self._is_ours() and await self._take_over()
            self._recorder.switch(self._is_writer)
            if self._is_writer:
                await self._write(self._writer())
            trouble = ""
        except PlatformError as error:
            trouble = str(error)
            self._recorder.switch(self._is_ours())
        if trouble and trouble != self.trouble:
            log.warning("the history is not stored, and no action waits for it: %s", trouble)
        self.trouble = trouble

    async def _take_over(self) -> bool:
        """Return whether this watch writes. If another one wrote last, go on from its history."""
        head, now = await load_head(self._store), self._clock()
        if not may_write(head, self._writer(), self._is_new, now):
            if self._is_writer or self._is_new:
                log.info("another watch records the history")
            self._is_new = False
            return False
        if self._is_writer and not head:
            log.warning("%s was deleted, so the history is written again", HEAD)
            self._parts, self._all_written = set(), -math.inf
        elif not (self._is_writer and head and self._has_all_of(head)):
            self._adopt(await load_history(self._store, now, is_for_writing=True))
            self._adopted = head.time if head else None
        self._is_new = False
        return True

    def _has_all_of(self, head: Head) -> bool:
        return head.time == self._adopted or bool(head.writer and head.writer.id == self._id)

    def _adopt(self, stored: History) -> None:
        for problem in stored.problems:
            log.warning("the history is not complete: %s", problem)
        incidents, head = IncidentLog(stored.incidents), stored.head
        if head:
            self._began = 0
            incidents.removed_until = head.complete_since
            incidents.faults_removed_until = head.faults_complete_since
        self._parts = {part_of(it.number) for it in stored.incidents}
        self._all_written = self._clock()
        self._recorder.adopt(incidents, head.timeline if head else None)

    async def _hand_over(self) -> None:
        """Write all that is left, and let the next watch start at once."""
        head = await load_head(self._store)
        if head and head.writer and head.writer.id == self._id:
            self._recorder.record()
            await self._write(None)

    async def _write(self, writer: Writer | None) -> None:
        """The head is first: it must not call the history complete when incidents are gone."""
        incidents, store = self._recorder.log, self._store
        due = {*map(part_of, incidents.unsaved)}
        if is_whole := (now := self._clock()) - self._all_written > _WRITE_ALL:
            due |= {*map(part_of, incidents.incidents)}
        await store.write_document(HEAD, packed_head(self._head(writer)))
        for part in sorted(due):
            data = packed_part(incidents, part)
            written = {it for it in incidents.unsaved if part_of(it) == part}
            incidents.unsaved -= written
            try:
                await store.write_document(PARTS[part], data)
            except BaseException:
                incidents.unsaved |= written
                raise
            self._parts.add(part)
        if is_whole:
            self._all_written = now

    def _writer(self) -> Writer:
        expires = self._clock() + max(3 * self._pause, _LEAST_EXPIRY)
        return Writer(self._id, self._acts, len(self._nodes.states), expires)

    def _head(self, writer: Writer | None) -> Head:
        incidents, timeline, now = self._recorder.log, self._recorder.timeline, self._clock()
        self._recorder.note_time()
        return Head(
            VERSION,
            now,
            max(self._began, incidents.removed_until),
            max(self._began, incidents.faults_removed_until),
            writer,
            tuple(sorted(self._parts)),
            timeline,
        )
