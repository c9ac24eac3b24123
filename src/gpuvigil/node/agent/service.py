"""Combines samples, the kernel log and the PCI bus into the agent's report."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.health.fault_tracker import FaultTracker, PciDevice
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import (
    LONGEST_DETAIL,
    SCHEMA,
    AgentReport,
    DriverState,
    GpuStatus,
    Health,
    Unknown,
    UnknownCause,
)
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import clipped, slot_of, span
from gpuvigil.node import host
from gpuvigil.node.agent import checkpoint
from gpuvigil.node.agent.change_log import log_changes
from gpuvigil.node.agent.check_file import AGENTS_FILE, CheckFile
from gpuvigil.node.agent.checks import HardwareChecks
from gpuvigil.node.agent.kernel_log import KernelLog
from gpuvigil.node.agent.metrics.derived import DerivedFields
from gpuvigil.node.agent.nvml_access import NvmlAccess
from gpuvigil.node.agent.sample_cache import SampleCache
from gpuvigil.node.agent.sampler import Sampler, SamplingConfig
from gpuvigil.node.agent.workers import WorkerPool
from gpuvigil.node.driver import boot_id
from gpuvigil.node.nvml.messages import NvmlEvent, Reading

_TICK = 0.25
_BUS_INTERVAL = 5.0
_SAVE_INTERVAL = 1.0
_CLOCK_STEP = 0.25
# A reset also takes a GPU off the bus, but for fewer deadlines than this.
_SILENT_DEADLINES = 3


@dataclass(frozen=True)
class FaultDetection:
    """The settings for detecting faults."""

    policy: XidPolicy
    kernel_log: Path
    hung_after: float
    check_times: CheckTimes
    check_file: str = AGENTS_FILE


class AgentService:
    def __init__(
        self,
        node: str,
        plan: SamplingConfig,
        faults: FaultDetection | None,
        counts: DerivedFields,
        checkpoint_file: checkpoint.CheckpointFile,
        counts_gpus: bool,
    ) -> None:
        """`counts_gpus` is False if some GPUs are left off the page on purpose."""
        self._now = asyncio.get_running_loop().time
        self.sample_cache = SampleCache(plan.max_age(plan.briefly), self._now())
        self.pool = WorkerPool(checkpoint_file.state)
        self.counts = counts
        self.revision = 0
        """Changes with anything that is served."""
        self.news = asyncio.Event()
        """Set, and replaced, when the report changes."""
        self._node, self._plan, self._faults, self._checkpoint_file = (
            node,
            plan,
            faults,
            checkpoint_file,
        )
        self._counts_gpus = counts_gpus
        self._passed_through, self._policy_error = 0, ""
        self._sampler = Sampler(
            plan,
            self.sample_cache,
            self.pool,
            NvmlAccess(plan.host_root, checkpoint_file.state),
            self,
        )
        saved = checkpoint_file.load() if faults else checkpoint_file.saved
        policy = faults.policy if faults else XidPolicy({})
        self._tracker = tracker = FaultTracker(policy, plan.deadline, saved.faults, saved.unknowns)
        tracker.note_driver(boot_id(plan.host_root), "")
        tracker.devices = {pci: PciDevice(uuid) for pci, uuid in saved.uuids.items()}
        self._follow_the_date()
        self._log = faults and KernelLog(
            faults.kernel_log,
            tracker.boot,
            saved.cursor,
            checkpoint_file.loss is not None,
            self._on_records,
            self.on_change,
        )
        self._checks = faults and HardwareChecks(
            plan,
            faults.check_times,
            self.sample_cache,
            CheckFile(checkpoint_file.state, faults.check_file, node),
            self.on_change,
        )
        self._note_bus(host.read_host(plan.host_root))
        if saved.cursor and saved.cursor.boot != tracker.boot:
            tracker.forget_replaced_gpus(self.sample_cache.on_bus or (), len(saved.uuids))
        else:
            tracker.failed_starts = set(saved.failed_starts)
        # Start from the time, so that a restarted agent does not repeat a sequence number.
        self.report = self._report(int(time.time() * 1000))

    async def run(self) -> None:
        loops = (self._sampler.run, self.pool.run, self._tick, self._watch_bus)
        try:
            async with asyncio.TaskGroup() as tasks:
                for loop in loops:
                    tasks.create_task(loop())
                if self._checks:
                    tasks.create_task(self._checks.run())
                if self._log:
                    tasks.create_task(self._follow(self._log))
                    tasks.create_task(self._save(self._log))
        finally:
            if self._log and self._checkpoint_file.needs(current := self._checkpoint(self._log)):
                self._checkpoint_file.save(current)
            await self.pool.close()

    def dated_report(self, nonce: str) -> AgentReport:
        """Return the report as it is served, with Unix timestamps."""
        driver = replace(self.report.driver, since=self.time_of_day(self.report.driver.since))
        return replace(self.report, nonce=nonce, time=time.time(), driver=driver)

    def time_of_day(self, moment: float) -> float:
        self._follow_the_date()
        return self._tracker.epoch + moment

    @property
    def is_settled(self) -> bool:
        """Whether the log has been read, every record has been evaluated, and the checks ran."""
        is_reading = self._log and not (self._log.is_followed or self._log.trouble)
        is_checking = self._checks and not self._checks.has_run
        return not (is_reading or is_checking or self._tracker.has_questions)

    @property
    def wants_brief_sessions(self) -> bool:
        """Whether to close NVML between samples. A reset, or removing a lost GPU, needs that."""
        healths = {gpu.health for gpu in self.report.gpus}
        return (
            self._tracker.awaits_a_reset
            or Health.LOST in healths
            or Health.RESPONDING not in healths
        )

    @property
    def wants_a_new_session(self) -> bool:
        """Whether to reopen NVML. It finds GPUs only at the start of a session."""
        return any(gpu.health in (Health.FAILED, Health.UNSEEN) for gpu in self.report.gpus)

    def note_policy(self, policy: XidPolicy, error: str | None) -> None:
        """Judge new XIDs by this policy. `error` is why a newer one could not be loaded."""
        self._tracker.policy, self._policy_error = policy, clipped(error or "", LONGEST_DETAIL)

    def on_change(self) -> None:
        self.revision += 1
        self._publish()

    def on_reading(self, reading: Reading) -> None:
        gpu = next((it for it in self._statuses() if it.index == reading.index), None)
        if gpu and reading.identity:
            instances = {it.id: it.uuids for it in reading.instances}
            self._tracker.devices[gpu.device_key] = PciDevice(reading.identity.uuid, instances)
            self.counts.note_reading(gpu.device_key, reading, self._now())
        if gpu and self._faults:
            self._tracker.note_poll(gpu, reading.began, self._now())
        self.on_change()

    def on_nvml_event(self, nvml_event: NvmlEvent) -> None:
        self._sampler.sample_now()
        if nvml_event.xid is None or not nvml_event.gpu or not self._faults:
            return
        uuid = nvml_event.gpu.uuid
        known = (gpu.device_key for gpu in self.report.gpus if gpu.uuid == uuid)
        device_key = slot_of(nvml_event.gpu.bus_id) or next(known, uuid)
        self._tracker.devices.setdefault(device_key, PciDevice(uuid))
        record = Record(Topic.XID, device_key, nvml_event.xid, instance=nvml_event.instance)
        self.counts.note_xid(record, "events", self._now())
        if not (self._sees_log and self._tracker.policy.needs_its_text(nvml_event.xid)):
            self._tracker.note_record(record, self._now())
        self._after_news()

    @property
    def _sees_log(self) -> bool:
        return bool(self._log and self._log.is_followed)

    def _on_records(self, records: Sequence[Record], are_old: bool) -> None:
        for record in records:
            if are_old:
                self._tracker.note_old_record(record, self._now())
                continue
            # Anyone can write to syslog. While we run, sysfs shows a driver reload.
            if not (record.topic is Topic.LOADED and self._sees_log and self._tracker.load):
                self._tracker.note_record(record, self._now())
            if record.topic is Topic.XID and record.pci in self._tracker.devices:
                self.counts.note_xid(record, "log", self._now())
        if records:
            self._after_news()

    def _follow_the_date(self) -> None:
        if abs((epoch := time.time() - self._now()) - self._tracker.epoch) > _CLOCK_STEP:
            self._tracker.epoch = epoch

    async def _follow(self, log: KernelLog) -> None:
        # By now the sampler has told the tracker the driver's load ID.
        if loss := self._checkpoint_file.loss:
            detail = f"{loss}, so a fault from before this start may be forgotten"
            self._tracker.unknowns.add(UnknownCause.STATE_LOST, detail, self._now())
        await log.run()

    def _after_news(self) -> None:
        """Poll again after an XID, to learn the driver's recovery action."""
        changed = tuple(self._tracker.faults.values()) != self.report.faults
        self._sampler.sample_now(urgently=changed or self._tracker.has_questions)
        self.on_change()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self._follow_the_date()
            self.pool.renew_locks()
            if self._faults:
                self._tracker.tick(self._now())
                stuck = self._stuck(self._faults.hung_after)
                self._tracker.note_stuck(stuck, self.report.gpus, self._now())
            self._publish()

    def _stuck(self, after: float) -> dict[str, str]:
        device_keys = {
            gpu.index: gpu.device_key for gpu in self.report.gpus if gpu.health is Health.HUNG
        }
        any_answers = any(gpu.health is Health.RESPONDING for gpu in self.report.gpus)
        detail = f"a worker is still blocked in the driver {span(after)} after SIGKILL"
        found = {}
        for terminating in self.pool.stuck:
            # If other GPUs answer, blame the GPU that the worker hung on. Otherwise blame the node.
            device_key = device_keys.get(terminating.worker.current_gpu) if any_answers else ""
            if device_key is not None and self._now() - (terminating.killed_at or 0) > after:
                found[device_key] = detail
        return found

    async def _watch_bus(self) -> None:
        silent_since: dict[str, float] = {}
        while True:
            await asyncio.sleep(min(max(self._plan.interval, _TICK), _BUS_INTERVAL))
            paused = self.report.driver.state is DriverState.PAUSED
            failing = [
                it.pci
                for it in self.report.gpus
                if it.health is not Health.RESPONDING and not paused
            ]
            found, silent = await asyncio.to_thread(self._read_bus, failing)
            silent_since = {pci: silent_since.get(pci, self._now()) for pci in silent}
            long_ago = self._now() - _SILENT_DEADLINES * self._plan.deadline
            self.sample_cache.silent_on_bus = {
                pci for pci, it in silent_since.items() if it < long_ago
            }
            self._note_bus(found)
            if self._faults:
                self._note_absent()
            self._publish()

    def _read_bus(self, failing: Sequence[str]) -> tuple[host.HostGpus, list[str]]:
        root = self._plan.host_root
        found = host.read_host(root)
        asked = (address for address in found.addresses if slot_of(address) in failing)
        return found, [slot_of(address) for address in asked if host.is_silent(root, address)]

    def _note_bus(self, found: host.HostGpus) -> None:
        self._passed_through = found.passed_through
        if self._checks:
            self._checks.passed_through = found.passed_through
        self.sample_cache.on_bus = tuple(map(slot_of, found.addresses)) if found.countable else None
        for pci in self.sample_cache.on_bus or ():
            self._tracker.devices.setdefault(pci, PciDevice())

    def _note_absent(self) -> None:
        now, gpus = self._now(), self._statuses()
        for gpu in gpus:
            if gpu.pci in self.sample_cache.silent_on_bus and gpu.health is Health.LOST:
                self._tracker.note_poll(gpu, now, now)
            elif gpu.index is None and any(it.health is Health.RESPONDING for it in gpus):
                self._tracker.note_absence(gpu.pci, now)

    async def _save(self, log: KernelLog) -> None:
        while True:
            await asyncio.sleep(_SAVE_INTERVAL)
            if self._checkpoint_file.needs(current := self._checkpoint(log)):
                await asyncio.to_thread(self._checkpoint_file.save, current)

    def _checkpoint(self, log: KernelLog) -> checkpoint.AgentCheckpoint:
        tracker = self._tracker
        # A record that is not evaluated yet must be read again after a restart.
        cursor = self._checkpoint_file.saved.cursor if tracker.has_questions else log.cursor
        return checkpoint.AgentCheckpoint(
            checkpoint.VERSION,
            cursor,
            {pci: slot.uuid for pci, slot in tracker.devices.items() if slot.uuid},
            tuple(tracker.faults.values()),
            tuple(tracker.unknowns),
            frozenset(tracker.failed_starts),
        )

    def _unknowns(self) -> Iterator[Unknown]:
        if self._log and not self._log.is_followed:
            cause = self._log.trouble or "the kernel log is still being read"
            detail = f"{cause}: XIDs 79, 119 and 120 may be missed"
            yield Unknown(UnknownCause.LOG_UNREAD, clipped(detail, LONGEST_DETAIL))
        if trouble := self._checkpoint_file.trouble or (self._checks and self._checks.file.trouble):
            detail = f"{trouble}, so a restart may forget a fault"
            yield Unknown(UnknownCause.STATE_UNSAVED, clipped(detail, LONGEST_DETAIL))
        for unknown in self._tracker.unknowns:
            yield replace(unknown, gpu=self._tracker.devices.get(unknown.pci, PciDevice()).uuid)

    def _statuses(self) -> list[GpuStatus]:
        uuids = {pci: slot.uuid for pci, slot in self._tracker.devices.items()}
        return self.sample_cache.statuses(self._now(), uuids, self._sees_log)

    def _report(self, sequence: int) -> AgentReport:
        """Build the report, without nonce and time. The driver's `since` is a monotonic time."""
        driver, on_bus = self.sample_cache.driver(self._now()), self.sample_cache.on_bus
        self._tracker.note_driver(self._tracker.boot, driver.load)
        return AgentReport(
            SCHEMA,
            self._node,
            "",
            sequence,
            0.0,
            self._tracker.boot,
            self._plan.interval,
            self.sample_cache.max_age,
            len(on_bus) if on_bus is not None and self._counts_gpus else None,
            driver,
            tuple(self._statuses()),
            tuple(self._tracker.faults.values()),
            tuple(self._tracker.gpu_events),
            tuple(self._unknowns()),
            self._passed_through,
            self._policy_error,
            self._checks.report(self._tracker.faults.values()) if self._checks else None,
            tuple(self._tracker.kernel_lines),
        )

    def _publish(self) -> None:
        old = self.report
        if (new := self._report(old.sequence)) != old:
            self.report = replace(new, sequence=old.sequence + 1)
            self.revision += 1
            log_changes(old, new)
            self.news.set()
            self.news = asyncio.Event()
        if self._checks:
            self._checks.note_change(new.driver.state)
