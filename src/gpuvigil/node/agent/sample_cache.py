"""Keeps the latest state of the driver and the GPUs. It never returns values that are too old."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuvigil.core.checks.gpu import memory_failed
from gpuvigil.core.model.agent_report import LONGEST_DETAIL, Driver, DriverState, GpuStatus, Health
from gpuvigil.core.model.scrape import RECOVERY_ACTION
from gpuvigil.core.text import clipped, slot_of, span
from gpuvigil.node.driver import Module
from gpuvigil.node.nvml.messages import Counted, Identity, Reading

_GPU_RESET = 1
_SILENT = "its PCI configuration reads as all ones, so it has left the bus"


class SampleCache:
    """All times are monotonic."""

    def __init__(self, max_age: float, now: float) -> None:
        self.max_age = max_age
        self.is_brief = False
        """NVML is closed between samples, so its events are missed."""
        self.on_bus: tuple[str, ...] | None = None
        self.silent_on_bus: Collection[str] = ()
        self.samples = 0
        self.restarts = Counter[str]()
        self.last_sample: tuple[float, float] | None = None
        """When the last sample ended, and when it began."""
        self._driver = Driver(DriverState.STARTING, since=now)
        self.count = 0
        self._readings: dict[int, tuple[Reading, float]] = {}
        self._identities: dict[int, Identity] = {}
        self.last_good: dict[str, Reading] = {}
        """Each GPU's last good reading, by UUID.

        It gives the labels of a GPU that no longer answers.
        """
        self._suspects: dict[int, tuple[Health, str]] = {}

    @property
    def suspects(self) -> tuple[int, ...]:
        """The GPUs on which a worker hung or crashed, until they answer."""
        return tuple(self._suspects)

    def note_module(self, module: Module | None) -> None:
        module = module or Module()
        if module.load != self._driver.load:
            self.count, self._identities, self._suspects = 0, {}, {}
        self._driver = replace(self._driver, version=module.version, load=module.load)

    def note_sessions(self, is_brief: bool, max_age: float) -> None:
        self.is_brief, self.max_age = is_brief, max_age

    def drop_values(self, state: DriverState, detail: str, now: float) -> None:
        self._readings.clear()
        self._set_state(state, detail, now)

    def note_count(self, counted: Counted) -> None:
        if counted.gpus != self.count:
            self._readings, self._identities, self._suspects = {}, {}, {}
        self.count, self._driver = counted.gpus, replace(self._driver, version=counted.version)

    def note_reading(self, reading: Reading, now: float) -> None:
        self._suspects.pop(reading.index, None)
        self._readings[reading.index] = reading, now
        if reading.identity:
            self._identities[reading.index] = reading.identity
        if reading.health is Health.RESPONDING:
            self.last_sample = now, reading.began
            if reading.identity:
                self.last_good[reading.identity.uuid] = reading

    def note_suspect(self, index: int, health: Health, detail: str) -> None:
        self._readings.pop(index, None)
        self._suspects[index] = health, detail

    def note_round(self, now: float) -> None:
        self.samples += 1
        self._set_state(DriverState.READY, "" if self.count else "NVML lists no GPU", now)

    def readings(self, now: float) -> list[Reading]:
        """Return the readings that may be served."""
        return [it for it in self._new(now).values() if it.health is Health.RESPONDING]

    def driver(self, now: float) -> Driver:
        driver = self._driver
        if driver.state not in (DriverState.READY, DriverState.STARTING) or self._new(now):
            return driver
        late = [detail for health, detail in self._suspects.values() if health is Health.HUNG]
        if self._readings:
            late.append(f"no GPU has answered for {span(self.max_age)}")
        return replace(driver, state=DriverState.HUNG, detail=late[0]) if late else driver

    def statuses(self, now: float, uuids: Mapping[str, str], sees_log: bool) -> list[GpuStatus]:
        """Return each GPU's status. `uuids` has the saved UUIDs, for a GPU that cannot be asked."""
        new, device_keys = self._new(now), self._device_keys()
        found = [
            self._status(index, new.get(index), device_keys.get(index, ""))
            for index in range(self.count)
        ]
        unlisted = sorted(set(self.on_bus or ()) - set(device_keys.values()))
        is_ready = self._driver.state is DriverState.READY
        detail = "it is on the PCI bus, but NVML does not list it" if is_ready else ""
        found += [GpuStatus("", pci, Health.UNSEEN, detail=detail) for pci in unlisted]
        return [
            replace(
                gpu,
                uuid=gpu.uuid or uuids.get(gpu.pci, ""),
                monitored=gpu.monitored or sees_log,
                **({"health": Health.LOST, "detail": _SILENT} if self._has_left(gpu) else {}),
            )
            for gpu in found
        ]

    def _has_left(self, gpu: GpuStatus) -> bool:
        return gpu.pci in self.silent_on_bus and gpu.health not in (Health.RESPONDING, Health.LOST)

    def _new(self, now: float) -> dict[int, Reading]:
        in_order = sorted(self._readings.items())
        return {index: it for index, (it, at) in in_order if now - at <= self.max_age}

    def _device_keys(self) -> dict[int, str]:
        """Return each GPU's PCI address by index.

        A lost GPU reports none. NVML numbers GPUs in bus order, so the free addresses are used.
        """
        device_keys = {
            index: slot_of(it.bus_id) for index, it in self._identities.items() if it.bus_id
        }
        nameless = [index for index in range(self.count) if index not in device_keys]
        free = sorted(set(self.on_bus or ()) - set(device_keys.values()))
        return device_keys | (
            dict(zip(nameless, free, strict=True)) if len(nameless) == len(free) else {}
        )

    def _status(self, index: int, reading: Reading | None, pci: str) -> GpuStatus:
        identity = self._identities.get(index) or Identity("", "", "", None)
        health, detail = self._suspects.get(index, (Health.UNSEEN, ""))
        status = GpuStatus(identity.uuid, pci, health, index, identity.model, detail)
        status = replace(status, serial=identity.serial, minor=identity.minor)
        if not reading:
            return status
        recovery = reading.values.get(RECOVERY_ACTION)
        return replace(
            status,
            health=reading.health,
            detail=reading.detail,
            recovery=_GPU_RESET
            if reading.needs_reset
            else None
            if recovery is None
            else int(recovery),
            memory_failed=memory_failed.has_failed(reading.values),
            monitored=reading.sends_events and not self.is_brief,
        )

    def _set_state(self, state: DriverState, detail: str, now: float) -> None:
        since = self._driver.since if state is self._driver.state else now
        detail = clipped(detail, LONGEST_DETAIL)
        self._driver = replace(self._driver, state=state, detail=detail, since=since)
