"""Joins all that the agent learns of its node, and says when there is news."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gpuvigil.core.health.fault_tracker import FaultBook, Slot
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import (
    LONGEST_DETAIL,
    SCHEMA,
    AgentReport,
    Cause,
    DriverState,
    GpuStatus,
    Health,
    Unknown,
)
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import clipped, slot_of, span
from gpuvigil.node import host
from gpuvigil.node.agent import checkpoint
from gpuvigil.node.agent.change_log import log_changes
from gpuvigil.node.agent.kernel_log import KernelLog
from gpuvigil.node.agent.metrics.derived import Counts
from gpuvigil.node.agent.nvml_access import Permits
from gpuvigil.node.agent.sample_cache import Board
from gpuvigil.node.agent.sampler import Plan, Sampler
from gpuvigil.node.agent.workers import Crew
from gpuvigil.node.driver import boot_id
from gpuvigil.node.nvml.messages import Alarm, Reading

_TICK = 0.25
_BUS_INTERVAL = 5.0
_SAVE_INTERVAL = 1.0
_CLOCK_STEP = 0.25
# A reset takes a GPU off the bus too, but not for this many deadlines.
_SILENT_DEADLINES = 3


@dataclass(frozen=True)
class Faults:
    """How they are looked for."""

    policy: XidPolicy
    kernel_log: Path
    hung_after: float


class Station:
    def __init__(
        self,
        node: str,
        plan: Plan,
        faults: Faults | None,
        counts: Counts,
        notebook: checkpoint.Notebook,
        counts_gpus: bool,
    ) -> None:
        """Without `counts_gpus` some are left off the page on purpose, so none is expected."""
        self._now = asyncio.get_running_loop().time
        self.board = Board(plan.max_age(plan.briefly), self._now())
        self.crew = Crew(notebook.state)
        self.counts = counts
        self.revision = 0
        """Changes with anything that is served."""
        self.news = asyncio.Event()
        """Set, and replaced, when the report changes."""
        self._node, self._plan, self._faults, self._notebook = node, plan, faults, notebook
        self._counts_gpus = counts_gpus
        self._sampler = Sampler(
            plan, self.board, self.crew, Permits(plan.host_root, notebook.state), self
        )
        saved = notebook.recall() if faults else notebook.saved
        policy = faults.policy if faults else XidPolicy({})
        self._book = book = FaultBook(policy, plan.deadline, saved.faults, saved.unknowns)
        book.note_driver(boot_id(plan.host_root), "")
        book.slots = {pci: Slot(uuid) for pci, uuid in saved.uuids.items()}
        self._follow_the_date()
        self._log = faults and KernelLog(
            faults.kernel_log,
            book.boot,
            saved.cursor,
            notebook.loss is not None,
            self._on_records,
            self.on_change,
        )
        self._note_bus(host.read_host(plan.host_root))
        if saved.cursor and saved.cursor.boot != book.boot:
            book.forget_the_replaced(self.board.on_bus or (), len(saved.uuids))
        else:
            book.failed_starts = set(saved.failed_starts)
        # A restarted agent must not repeat a number that a listener waits to see change.
        self.report = self._report(int(time.time() * 1000))

    async def run(self) -> None:
        loops = (self._sampler.run, self.crew.run, self._tick, self._watch_bus)
        try:
            async with asyncio.TaskGroup() as tasks:
                for loop in loops:
                    tasks.create_task(loop())
                if self._log:
                    tasks.create_task(self._follow(self._log))
                    tasks.create_task(self._save(self._log))
        finally:
            if self._log and self._notebook.needs(current := self._memory(self._log)):
                self._notebook.keep(current)
            await self.crew.close()

    def dated_report(self, nonce: str) -> AgentReport:
        """The report with times of day, as it is served."""
        driver = replace(self.report.driver, since=self.time_of_day(self.report.driver.since))
        return replace(self.report, nonce=nonce, time=time.time(), driver=driver)

    def time_of_day(self, moment: float) -> float:
        self._follow_the_date()
        return self._book.epoch + moment

    @property
    def is_settled(self) -> bool:
        """Whether the log has been read, and each of its records judged."""
        is_reading = self._log and not (self._log.is_followed or self._log.trouble)
        return not is_reading and not self._book.has_questions

    @property
    def wants_brief_sessions(self) -> bool:
        """A reset needs us gone, and so does the removal of a lost GPU."""
        healths = {gpu.health for gpu in self.report.gpus}
        return self._book.awaits_a_reset or Health.LOST in healths or Health.WELL not in healths

    @property
    def wants_a_new_session(self) -> bool:
        """NVML finds its GPUs as a session begins, so it would never see one that comes later."""
        return any(gpu.health in (Health.FAILED, Health.UNSEEN) for gpu in self.report.gpus)

    def on_change(self) -> None:
        self.revision += 1
        self._publish()

    def on_reading(self, reading: Reading) -> None:
        gpu = next((it for it in self._statuses() if it.index == reading.index), None)
        if gpu and reading.identity:
            instances = {it.id: it.uuids for it in reading.instances}
            self._book.slots[gpu.place] = Slot(reading.identity.uuid, instances)
            self.counts.note_reading(gpu.place, reading, self._now())
        if gpu and self._faults:
            self._book.note_poll(gpu, reading.began, self._now())
        self.on_change()

    def on_alarm(self, alarm: Alarm) -> None:
        self._sampler.nudge()
        if alarm.xid is None or not alarm.gpu or not self._faults:
            return
        uuid = alarm.gpu.uuid
        known = (gpu.place for gpu in self.report.gpus if gpu.uuid == uuid)
        place = slot_of(alarm.gpu.bus_id) or next(known, uuid)
        self._book.slots.setdefault(place, Slot(uuid))
        record = Record(Topic.XID, place, alarm.xid, instance=alarm.instance)
        self.counts.note_xid(record, "events", self._now())
        if not (self._sees_log and self._faults.policy.needs_its_text(alarm.xid)):
            self._book.note_record(record, self._now())
        self._after_news()

    @property
    def _sees_log(self) -> bool:
        return bool(self._log and self._log.is_followed)

    def _on_records(self, records: Sequence[Record], are_old: bool) -> None:
        for record in records:
            if are_old:
                self._book.note_old_record(record, self._now())
                continue
            # Anyone can write to syslog. While we watch, sysfs tells of a reload.
            if not (record.topic is Topic.LOADED and self._sees_log and self._book.load):
                self._book.note_record(record, self._now())
            if record.topic is Topic.XID and record.pci in self._book.slots:
                self.counts.note_xid(record, "log", self._now())
        if records:
            self._after_news()

    def _follow_the_date(self) -> None:
        if abs((epoch := time.time() - self._now()) - self._book.epoch) > _CLOCK_STEP:
            self._book.epoch = epoch

    async def _follow(self, log: KernelLog) -> None:
        # The sampler has told the book which load of the driver this is about.
        if loss := self._notebook.loss:
            detail = f"{loss}, so a fault from before this start may be forgotten"
            self._book.unknowns.add(Cause.STATE_LOST, detail, self._now())
        await log.run()

    def _after_news(self) -> None:
        """The driver's word on an XID is in the next poll."""
        changed = tuple(self._book.faults.values()) != self.report.faults
        self._sampler.nudge(urgently=changed or self._book.has_questions)
        self.on_change()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self._follow_the_date()
            self.crew.renew_locks()
            if self._faults:
                self._book.tick(self._now())
                stuck = self._stuck(self._faults.hung_after)
                self._book.note_stuck(stuck, self.report.gpus, self._now())
            self._publish()

    def _stuck(self, after: float) -> dict[str, str]:
        places = {gpu.index: gpu.place for gpu in self.report.gpus if gpu.health is Health.HUNG}
        any_answers = any(gpu.health is Health.WELL for gpu in self.report.gpus)
        detail = f"a worker is still blocked in the driver {span(after)} after SIGKILL"
        found = {}
        for leaver in self.crew.stuck:
            # While other GPUs answer, the one that it hung on is to blame. Else it is the node.
            place = places.get(leaver.worker.reaching) if any_answers else ""
            if place is not None and self._now() - (leaver.killed_at or 0) > after:
                found[place] = detail
        return found

    async def _watch_bus(self) -> None:
        silent_since: dict[str, float] = {}
        while True:
            await asyncio.sleep(min(max(self._plan.interval, _TICK), _BUS_INTERVAL))
            paused = self.report.driver.state is DriverState.PAUSED
            unwell = [
                it.pci for it in self.report.gpus if it.health is not Health.WELL and not paused
            ]
            found, silent = await asyncio.to_thread(self._read_bus, unwell)
            silent_since = {pci: silent_since.get(pci, self._now()) for pci in silent}
            long_ago = self._now() - _SILENT_DEADLINES * self._plan.deadline
            self.board.silent_on_bus = {pci for pci, it in silent_since.items() if it < long_ago}
            self._note_bus(found)
            if self._faults:
                self._note_absent()
            self._publish()

    def _read_bus(self, unwell: Sequence[str]) -> tuple[host.HostGpus, list[str]]:
        root = self._plan.host_root
        found = host.read_host(root)
        asked = (address for address in found.addresses if slot_of(address) in unwell)
        return found, [slot_of(address) for address in asked if host.is_silent(root, address)]

    def _note_bus(self, found: host.HostGpus) -> None:
        self.board.on_bus = tuple(map(slot_of, found.addresses)) if found.countable else None
        for pci in self.board.on_bus or ():
            self._book.slots.setdefault(pci, Slot())

    def _note_absent(self) -> None:
        now, gpus = self._now(), self._statuses()
        for gpu in gpus:
            if gpu.pci in self.board.silent_on_bus and gpu.health is Health.LOST:
                self._book.note_poll(gpu, now, now)
            elif gpu.index is None and any(it.health is Health.WELL for it in gpus):
                self._book.note_absence(gpu.pci, now)

    async def _save(self, log: KernelLog) -> None:
        while True:
            await asyncio.sleep(_SAVE_INTERVAL)
            if self._notebook.needs(current := self._memory(log)):
                await asyncio.to_thread(self._notebook.keep, current)

    def _memory(self, log: KernelLog) -> checkpoint.Memory:
        book = self._book
        # A record that is not judged yet must be read again after a restart.
        cursor = self._notebook.saved.cursor if book.has_questions else log.cursor
        return checkpoint.Memory(
            checkpoint.VERSION,
            cursor,
            {pci: slot.uuid for pci, slot in book.slots.items() if slot.uuid},
            tuple(book.faults.values()),
            tuple(book.unknowns),
            frozenset(book.failed_starts),
        )

    def _unknowns(self) -> Iterator[Unknown]:
        if self._log and not self._log.is_followed:
            cause = self._log.trouble or "the kernel log is still being read"
            detail = f"{cause}: XIDs 79, 119 and 120 may go unseen"
            yield Unknown(Cause.LOG_UNREAD, clipped(detail, LONGEST_DETAIL))
        if self._notebook.trouble:
            detail = f"{self._notebook.trouble}, so a restart may forget a fault"
            yield Unknown(Cause.STATE_UNSAVED, clipped(detail, LONGEST_DETAIL))
        for unknown in self._book.unknowns:
            yield replace(unknown, gpu=self._book.slots.get(unknown.pci, Slot()).uuid)

    def _statuses(self) -> list[GpuStatus]:
        uuids = {pci: slot.uuid for pci, slot in self._book.slots.items()}
        return self.board.statuses(self._now(), uuids, self._sees_log)

    def _report(self, sequence: int) -> AgentReport:
        """With no nonce and no time, and with the driver's `since` on the monotonic clock."""
        driver, on_bus = self.board.driver(self._now()), self.board.on_bus
        self._book.note_driver(self._book.boot, driver.load)
        return AgentReport(
            SCHEMA,
            self._node,
            "",
            sequence,
            0.0,
            self._book.boot,
            self._plan.interval,
            self.board.max_age,
            len(on_bus) if on_bus is not None and self._counts_gpus else None,
            driver,
            tuple(self._statuses()),
            tuple(self._book.faults.values()),
            tuple(self._book.sightings),
            tuple(self._unknowns()),
        )

    def _publish(self) -> None:
        old = self.report
        if (new := self._report(old.sequence)) != old:
            self.report = replace(new, sequence=old.sequence + 1)
            self.revision += 1
            log_changes(old, new)
            self.news.set()
            self.news = asyncio.Event()
