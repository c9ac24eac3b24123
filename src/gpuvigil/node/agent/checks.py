"""Runs the hardware checks on the agent's samples and on sysfs."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.clients.daemon_thread import in_daemon_thread
from gpuvigil.core.checks import signals
from gpuvigil.core.checks.gpu import memory_failed
from gpuvigil.core.checks.links import fabric
from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.checks.registry import SIGNALS
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.checks.tracker import CheckTracker
from gpuvigil.core.model.agent_report import DriverState, Fault
from gpuvigil.core.model.check_report import CheckReport, CheckResult, PartName
from gpuvigil.core.model.scrape import MIG_MODE
from gpuvigil.core.text import clipped, slot_of
from gpuvigil.formats.metrics.fields import is_blank
from gpuvigil.node.agent.check_file import CheckFile
from gpuvigil.node.agent.sample_cache import SampleCache
from gpuvigil.node.agent.sampler import SamplingConfig
from gpuvigil.node.driver import boot_id, uptime
from gpuvigil.node.nvml.messages import Reading
from gpuvigil.node.sysfs import pcie, ports

log = logging.getLogger(__name__)


class _Sysfs(Struct, frozen=True):
    ports: tuple[Part, ...] | None = None
    hidden_nics: frozenset[str] = frozenset()
    errors: dict[str, dict[str, float]] = {}
    """The AER counters of each GPU, by slot."""


class HardwareChecks:
    def __init__(
        self,
        plan: SamplingConfig,
        times: CheckTimes,
        cache: SampleCache,
        file: CheckFile,
        on_change: Callable[[], None],
    ) -> None:
        self.file = file
        self.passed_through = 0
        self.has_run = False
        self._plan, self._times, self._cache, self._on_change = plan, times, cache, on_change
        self._tracker = CheckTracker(times, file.load())
        self._now = asyncio.get_running_loop().time
        self._due = asyncio.Event()
        self._round: object = None
        self._sysfs: asyncio.Future[_Sysfs] | None = None
        self._saved = b""
        self._logged: set[str] = set()

    def report(self, faults: Iterable[Fault]) -> CheckReport:
        """Return the results. The agent's fault tracker also knows failed memory and SXids."""
        report = self._tracker.report
        results = [
            replace(it, has_fault=it.check == memory_failed.CHECK.name) for it in report.results
        ]
        results += (
            CheckResult(
                fabric.CHECK.name, fabric.CHECK.severity, PartName(), it.detail, has_fault=True
            )
            for it in faults
            if it.detail.startswith("SXid ") and not it.recovered
        )
        return replace(report, results=tuple(results)) if results else report

    def note_change(self, driver: DriverState) -> None:
        """Run the checks after each sample of all GPUs, and when the driver's state changes."""
        if driver is not DriverState.STARTING and self._round != (self._cache.samples, driver):
            self._round = self._cache.samples, driver
            self._due.set()

    async def run(self) -> None:
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._plan.interval):
                        await self._due.wait()
                # Without a driver there are no samples, but the ports are still checked.
                if self._due.is_set() or (self._round and not self._cache.readings(self._now())):
                    self._due.clear()
                    await self._check()
                    # An XID causes extra samples, which must not shorten a check's patience.
                    await asyncio.sleep(self._plan.interval / 2)
        finally:
            if self.has_run:
                self.file.save(self.file.encoded(self._tracker.memory))

    async def _check(self) -> None:
        readings, time = self._cache.readings(self._now()), self._now()
        sample = self._sample(readings, time, await self._read_sysfs())
        if self.file.was_released():
            self._tracker, self._saved = CheckTracker(self._times), b""
        tracker = self._tracker
        tracker.note(sample)
        for name in tracker.errors.keys() - self._logged:
            self._logged.add(name)
            log.error("the check %s has a bug, and is skipped: %r", name, tracker.errors[name])
        # Counters change all the time. They are saved only with something that must not be lost.
        durable = msgspec.json.encode(
            (sample.boot, tracker.baseline, [it.id for it in tracker.report.results])
        )
        if durable != self._saved or self.file.trouble or not self.file.is_there:
            await asyncio.to_thread(self.file.save, self.file.encoded(tracker.memory))
            self._saved = durable
        self.has_run = True
        self._on_change()

    async def _read_sysfs(self) -> _Sysfs:
        """A read that hangs leaves the ports unknown. No other is started until it ends."""
        if not self._sysfs or self._sysfs.done():
            self._sysfs = in_daemon_thread(self._sysfs_now)
            await asyncio.wait([self._sysfs], timeout=self._plan.deadline)
        return self._sysfs.result() if self._sysfs.done() else _Sysfs()

    def _sysfs_now(self) -> _Sysfs:
        root = self._plan.host_root
        bus = root / "sys/bus/pci/devices"
        errors = {slot: pcie.read_errors(bus / f"{slot}.0") for slot in self._cache.on_bus or ()}
        try:
            found = ports.read_ports(root)
            has_nics = found or self._tracker.baseline.ports
            return _Sysfs(found, ports.hidden_nics(root) if has_nics else frozenset(), errors)
        except (OSError, RuntimeError):  # No permission, or a loop of symbolic links.
            return _Sysfs(errors=errors)

    def _sample(self, readings: list[Reading], time: float, sysfs: _Sysfs) -> NodeSample:
        root, cache = self._plan.host_root, self._cache
        driver = cache.driver(time)
        vbios = {
            str(it.values[signals.VBIOS_VERSION])
            for it in readings
            if signals.VBIOS_VERSION in it.values
        }
        return NodeSample(
            time,
            tuple(_parts(readings, sysfs)),
            max(len(cache.on_bus or ()) + self.passed_through, cache.count),
            driver.version if readings else "",
            clipped(", ".join(sorted(vbios))),
            sysfs.ports,
            sysfs.hidden_nics,
            boot=boot_id(root),
            load=driver.load,
            uptime=uptime(root),
        )


def _parts(readings: Iterable[Reading], sysfs: _Sysfs) -> Iterator[Part]:
    for reading in readings:
        if not (gpu := reading.identity):
            continue
        slot = slot_of(gpu.bus_id) or f"gpu{reading.index}"
        values = {
            signal: value
            for signal, value in reading.values.items()
            if signal in SIGNALS and not isinstance(value, str) and not is_blank(value)
        }
        values |= sysfs.errors.get(slot, {})
        is_mig = bool(reading.instances or values.get(MIG_MODE))
        yield Part(gpu.uuid, str(reading.index), slot, gpu.model, values, is_mig)
