"""Tracks the worst fault of each GPU on a node, from the kernel log and from NVML.

It keeps the current state and no queue. So many events cannot make it grow, and a slow reader
misses nothing.
"""

from collections.abc import Collection, Iterable, Mapping
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks.gpu import memory_failed
from gpuvigil.core.health.gpu_events import NOTE_LIFE, GpuEvents
from gpuvigil.core.health.kernel_lines import KernelLines
from gpuvigil.core.health.record_text import (
    FAILS_TO_START,
    code_of,
    described,
    device_key_of,
    is_gpu_loss,
)
from gpuvigil.core.health.recovery import (
    OFF_THE_BUS,
    REBOOTED,
    HardwareState,
    is_healthy,
    priority,
    recovery_evidence_for,
)
from gpuvigil.core.health.unknowns import Unknowns
from gpuvigil.core.health.xid_policy import Severity, XidPolicy, recovery_change
from gpuvigil.core.model.agent_report import (
    LONGEST_DETAIL,
    RECOVERY_ACTIONS,
    RESET_OR_REBOOT,
    Fault,
    GpuEvent,
    GpuStatus,
    Health,
    Unknown,
    UnknownCause,
    XidEvidence,
)
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import clipped

_MILD = (Severity.HARMLESS, Severity.NOTE)
# The same XID on the same GPU within this many seconds counts as one event.
_REPEAT_WINDOW = 10.0
_MOST_XIDS = 32
_BEFORE_FIRST_START = "before the agent's first start, "


class PciDevice(Struct, frozen=True):
    """The GPU at a PCI address. A GPU with no known address is stored under its UUID."""

    uuid: str = ""
    instances: Mapping[int, tuple[str, ...]] = {}
    """The UUIDs of the MIG devices in each GPU instance."""


class _TimedRecord(Struct, frozen=True):
    record: Record
    time: float


class FaultTracker:
    """The faults of one node's GPUs.

    `now` is a monotonic time, and `epoch + now` is the Unix time. The caller keeps `epoch` and
    `devices` up to date.
    """

    def __init__(
        self,
        policy: XidPolicy,
        patience: float,
        faults: Iterable[Fault] = (),
        unknowns: Iterable[Unknown] = (),
    ) -> None:
        """`patience` is how many seconds an unclear record waits for a poll or a later record."""
        self.boot = self.load = ""
        self.epoch = 0.0
        self.devices: dict[str, PciDevice] = {}
        self.faults = {fault.device_key: fault for fault in faults}
        self.gpu_events = GpuEvents()
        self.kernel_lines = KernelLines()
        self.unknowns = Unknowns(unknowns)
        self.failed_starts: set[str] = set()
        self.policy = policy
        self._patience = patience
        self._unsure: dict[str, dict[int, _TimedRecord]] = {}
        self._unconfirmed: dict[str, dict[tuple[Topic, int], Record]] = {}
        self._latest: dict[str, _TimedRecord] = {}
        self._raised: dict[str, dict[int | None, float]] = {}
        self._ruled_out = {at: {Code.XID} for at, it in self.faults.items() if not it.reset_asked}
        """For each GPU, the fault codes that a poll has ruled out since its last fatal line."""

    @property
    def awaits_a_reset(self) -> bool:
        standing = (it for it in self.faults.values() if not it.recovered and it.boot == self.boot)
        return any(fault.code is Code.XID for fault in standing)

    @property
    def has_questions(self) -> bool:
        return bool(self._unsure)

    def note_driver(self, boot: str, load: str) -> None:
        if self.load and load != self.load:
            self._unconfirmed, self.failed_starts = {}, set()
        self.boot, self.load = boot, load
        # A GPU that has not come back is never polled, so note the reboot here.
        for device_key, fault in self.faults.items():
            if boot and fault.boot not in ("", boot) and not fault.recovery_evidence:
                self.faults[device_key] = replace(fault, recovery_evidence=REBOOTED)
        self.unknowns.note_driver(boot, load)

    def forget_replaced_gpus(self, on_bus: Collection[str], had: int) -> None:
        """Drop GPUs that are gone after a reboot, if the node has as many GPUs as before."""
        if len(on_bus) >= had > 0:
            self.devices = {pci: device for pci, device in self.devices.items() if pci in on_bus}
            self.faults = {at: it for at, it in self.faults.items() if not at or at in on_bus}

    def note_record(self, record: Record, now: float) -> None:
        device_key, severity = device_key_of(record), self.policy.judge_record(record)
        self.kernel_lines.add(record, self.epoch + now)
        if self._note_about_the_log(record, now):
            if record.topic is Topic.LOADED:
                self._note_recovery_evidence(self.faults, "the driver was reloaded")
        elif device_key and not self._is_ours(device_key):
            self._note_event(record, now)
            if severity not in _MILD:
                detail = f"{self._describe(record)}; this node has no known GPU at that address"
                self.unknowns.add(UnknownCause.GPU_UNKNOWN, detail, now, device_key)
        elif record.topic is Topic.XID:
            self._note_xid(record, severity, now)
        elif self._is_failed_start_again(record):
            self._raise_record(record, now)
        elif severity in _MILD:
            self._note_event(record, now)
        elif device_key or record.topic is Topic.UVM_FATAL:
            self._raise_record(record, now)
        else:
            # One lost GPU also causes such lines. It is no reason to quarantine the whole node.
            self._unsure.setdefault("", {}).setdefault(record.code, _TimedRecord(record, now))

    def note_old_record(self, record: Record, now: float) -> None:
        """Note a record from before the agent's first start. The GPU may have been reset since."""
        if self._note_about_the_log(record, now):
            return
        self._note_event(record, now, _BEFORE_FIRST_START)
        self.kernel_lines.add(record, self.epoch + now)
        device_key = device_key_of(record)
        if _ends_a_recovery(record):
            self._drop_unconfirmed(device_key)
        elif self.policy.judge_record(record) not in _MILD or self._is_failed_start_again(record):
            records = self._unconfirmed.setdefault(device_key, {})
            if len(records) < _MOST_XIDS and (record.topic, record.code) not in records:
                records[record.topic, record.code] = record
                self._describe_unconfirmed(device_key, now)

    def note_poll(self, gpu: GpuStatus, began: float, now: float) -> None:
        """Note one poll of a GPU. It says nothing about events after `began`, when it started."""
        if not gpu.device_key:
            return
        self._apply_poll_to_records(gpu, began, now)
        self._raise_polled(gpu, now)
        if began >= max(self._raised.get(gpu.device_key, {}).values(), default=0):
            self._ruled_out.setdefault(gpu.device_key, set()).update(_states_ruled_out(gpu))
        hardware = HardwareState([gpu], self.boot, self.load)
        for device_key, fault in self.faults.items():
            is_about_it = device_key == gpu.device_key or (gpu.uuid and fault.gpu == gpu.uuid)
            is_later = began >= max(self._raised.get(device_key, {}).values(), default=0)
            if is_about_it and is_later and not fault.recovered:
                if gpu.is_healthy and fault.detail.startswith(FAILS_TO_START):
                    fault = replace(fault, recovery_evidence="the driver has started it")
                self._review(fault, hardware)

    def note_absence(self, pci: str, now: float) -> None:
        """Note that NVML works but does not list this GPU of the PCI bus."""
        if any(map(is_gpu_loss, self._unconfirmed.get(pci, {}).values())):
            self._confirm(pci, now)

    def note_stuck(
        self, device_keys: Mapping[str, str], gpus: Iterable[GpuStatus], now: float
    ) -> None:
        """Note the GPUs on which a killed worker is still blocked. The key "" is the whole node."""
        for device_key, detail in device_keys.items():
            self._raise(device_key, Code.DRIVER_HUNG, detail, now, polled=True)
        if "" in self.faults and "" not in device_keys and not self.faults[""].recovered:
            self._review(self.faults[""], HardwareState([*gpus], self.boot, self.load))

    def tick(self, now: float) -> None:
        for device_key in [*self._unsure]:
            if not device_key and self._has_a_lost_gpu():
                for record in self._take_unsure(device_key, now):
                    self._note_event(record, now, "after the loss of a GPU, ")
            for record in self._take_unsure(device_key, now - self._patience):
                self._raise_record(record, now)
        self.gpu_events.expire(now)

    def _note_about_the_log(self, record: Record, now: float) -> bool:
        """Handle a record that is about the log or the driver. Return False for a failure."""
        match record.topic:
            case Topic.LOADED:
                self._unconfirmed, self.failed_starts = {}, set()
                self.unknowns.note_load_in_log()
            case Topic.IDENTITY:
                if record.pci in self.devices:
                    self.devices[record.pci] = replace(self.devices[record.pci], uuid=record.text)
            case Topic.GAP:
                self.unknowns.add(
                    UnknownCause.LOG_GAP, f"{record.text}, so an XID may be lost", now
                )
            case Topic.UNKNOWN:
                detail = f"it is not clear whether the kernel wrote this line: {record.text}"
                self.unknowns.add(UnknownCause.LINE_UNKNOWN, detail, now)
            case _:
                return False
        return True

    def _is_ours(self, device_key: str) -> bool:
        return device_key in self.devices or not any(map(self._address, self.devices))

    def _address(self, device_key: str) -> str:
        return "" if self.devices.get(device_key, PciDevice()).uuid == device_key else device_key

    def _is_failed_start_again(self, record: Record) -> bool:
        if record.topic is not Topic.INIT_FAILED or not record.pci:
            return False
        is_again = record.pci in self.failed_starts
        self.failed_starts.add(record.pci)
        return is_again

    def _has_a_lost_gpu(self) -> bool:
        standing = (
            it for it in self.faults.values() if it.device_key and not self._may_be_recovered(it)
        )
        return any(it.code is Code.GPU_LOST or it.xid == OFF_THE_BUS for it in standing)

    def _note_xid(self, record: Record, severity: Severity, now: float) -> None:
        if _ends_a_recovery(record):
            self._note_recovery_evidence([record.pci], "the driver no longer asks for a recovery")
            self._drop_unconfirmed(record.pci)
        elif not recovery_change(record.code, record.text):
            self._latest[record.pci] = _TimedRecord(record, now)
        if severity is Severity.FATAL:
            self._raise_record(record, now)
        elif severity is Severity.UNSURE:
            waiting = self._unsure.setdefault(record.pci, {})
            if len(waiting) < _MOST_XIDS:
                waiting.setdefault(record.code, _TimedRecord(record, now))
        else:
            self._note_event(record, now, harmless=severity is Severity.HARMLESS)

    def _take_unsure(self, device_key: str, until: float) -> list[Record]:
        waiting = self._unsure.pop(device_key, {})
        if later := {code: it for code, it in waiting.items() if it.time > until}:
            self._unsure[device_key] = later
        return [it.record for it in waiting.values() if it.time <= until]

    def _apply_poll_to_records(self, gpu: GpuStatus, began: float, now: float) -> None:
        for record in self._take_unsure(gpu.device_key, began):
            if gpu.recovery == 0:
                self._note_event(record, now, "the driver asks for no recovery after ")
            else:
                self._raise_record(record, now)
        if gpu.is_healthy:
            self.failed_starts.discard(gpu.device_key)
            old = self._unconfirmed.get(gpu.device_key, {})
            if answered := [key for key, it in old.items() if self._is_answered(it, gpu)]:
                self._unconfirmed[gpu.device_key] = {
                    key: old[key] for key in old if key not in answered
                }
                self._describe_unconfirmed(gpu.device_key, now)

    def _is_answered(self, old: Record, healthy_gpu: GpuStatus) -> bool:
        """Return whether this poll clears an old record, as it would clear a new one."""
        is_unsure = self.policy.judge_record(old) is Severity.UNSURE
        return old.topic is Topic.INIT_FAILED or (is_unsure and healthy_gpu.recovery == 0)

    def _describe_unconfirmed(self, device_key: str, now: float) -> None:
        if not (records := [*self._unconfirmed[device_key].values()]):
            self._drop_unconfirmed(device_key)
            return
        worst = max(records, key=is_gpu_loss)
        detail = f"{_BEFORE_FIRST_START}{self._describe(worst)}; no reset has been seen since"
        self.unknowns.add(UnknownCause.OLD_XID, detail, now, device_key)

    def _drop_unconfirmed(self, device_key: str) -> Iterable[Record]:
        self.unknowns.remove(UnknownCause.OLD_XID, device_key)
        return self._unconfirmed.pop(device_key, {}).values()

    def _confirm(self, device_key: str, now: float) -> None:
        for record in self._drop_unconfirmed(device_key):
            self._raise_record(record, now)

    def _raise_polled(self, gpu: GpuStatus, now: float) -> None:
        device_key, asks = gpu.device_key, gpu.recovery in RESET_OR_REBOOT
        if asks or gpu.health is Health.LOST:
            self._confirm(device_key, now)
        elif gpu.health is Health.FAILED:
            self.note_absence(device_key, now)
        if gpu.health is Health.LOST:
            self._raise(device_key, Code.GPU_LOST, gpu.detail, now, polled=True)
        if gpu.memory_failed:
            self._raise(device_key, Code.MEMORY_FAILED, memory_failed.EVIDENCE, now, polled=True)
        if asks:
            detail = f"the driver asks for {RECOVERY_ACTIONS[gpu.recovery or 0]}"
            latest, xid = self._latest.get(device_key), None
            if latest and now - latest.time < NOTE_LIFE:
                detail, xid = f"{detail} after {self._describe(latest.record)}", latest.record.code
            self._raise(device_key, Code.XID, detail, now, xid, polled=True)
            self.faults[device_key] = replace(self.faults[device_key], reset_asked=True)

    def _raise_record(self, record: Record, now: float) -> None:
        xid, detail = record.code if record.topic is Topic.XID else None, self._describe(record)
        if record.topic is Topic.INIT_FAILED:
            detail = f"{FAILS_TO_START}: {detail}"
        self._raise(device_key_of(record), code_of(record), detail, now, xid)

    def _raise(
        self,
        device_key: str,
        code: Code,
        detail: str,
        now: float,
        xid: int | None = None,
        polled: bool = False,
    ) -> None:
        """Record a fault. Polling the same state again is not a new event. A later log line is."""
        uuid, old = self.devices.get(device_key, PciDevice()).uuid, self.faults.get(device_key)
        time, subject = self.epoch + now, f"{self.boot}{device_key}{code}{xid}{now}"
        identity = f"{int(time * 1000):x}-{crc32(subject.encode()):08x}"
        detail, pci = clipped(detail, LONGEST_DETAIL), self._address(device_key)
        new = Fault(identity, code, detail, time, uuid, pci, xid, self.boot, self.load)
        raised = self._raised.setdefault(device_key, {})
        is_repeat = not polled and xid in raised and now - raised[xid] < _REPEAT_WINDOW
        ruled_out = self._ruled_out.pop(device_key, set())
        if polled:
            self._ruled_out[device_key] = ruled_out - {code}
        else:
            recent = {it: at for it, at in raised.items() if now - at < _REPEAT_WINDOW}
            self._raised[device_key] = recent | {xid: now}

        if old is None or old.recovered or old.gpu not in ("", uuid):
            self.faults[device_key] = new
        elif self._may_be_recovered(old):
            # A fault that a reboot did not fix keeps its id, so a `release` of it still applies.
            same = polled and old.code is code
            new = replace(new, after_reboot=old.after_reboot or old.boot != self.boot)
            self.faults[device_key] = replace(new, id=old.id, time=old.time) if same else new
        elif self._priority(new) > self._priority(old):
            worse = replace(
                new,
                reset_asked=old.reset_asked,
                other_xids=old.other_xids,
                after_reboot=old.after_reboot,
            )
            self.faults[device_key] = _with_evidence(worse, old)
        elif not polled or code in ruled_out:
            # A new id, so that a release of the old fault does not cover this.
            renewed = old if is_repeat else replace(old, id=identity)
            self.faults[device_key] = renewed if polled else _with_evidence(renewed, new)

    def _priority(self, fault: Fault) -> int:
        """Rank a fault. A harmless XID adds nothing: only the driver's reset request counts."""
        if fault.detail.startswith(FAILS_TO_START):
            return -1  # It ends when the GPU answers, so it must not hide another fault.
        is_mild = fault.xid is not None and self.policy.judge(fault.xid) in _MILD
        return priority(replace(fault, xid=None) if is_mild else fault)

    def _may_be_recovered(self, fault: Fault) -> bool:
        return bool(recovery_evidence_for(fault, HardwareState((), self.boot, self.load)))

    def _review(self, fault: Fault, hardware: HardwareState) -> None:
        if not fault.gpu and fault.pci and fault.boot == self.boot:
            fault = replace(fault, gpu=hardware.gpus[0].uuid)
        evidence = recovery_evidence_for(fault, hardware)
        recovered = bool(evidence) and is_healthy(fault, hardware)
        self.faults[fault.device_key] = replace(
            fault, recovery_evidence=evidence, recovered=recovered
        )

    def _note_recovery_evidence(self, device_keys: Iterable[str], evidence: str) -> None:
        for device_key in self.faults.keys() & set(device_keys):
            fault = self.faults[device_key]
            known = recovery_evidence_for(fault, HardwareState((), self.boot))
            self.faults[device_key] = replace(fault, recovery_evidence=known or evidence)

    def _note_event(
        self, record: Record, now: float, lead: str = "", harmless: bool = False
    ) -> None:
        key = record.topic, record.pci, record.code, record.instance, lead
        if self.gpu_events.renew(key, now):
            return
        device, where = self.devices.get(record.pci, PciDevice()), device_key_of(record)
        instances = None if record.instance is None else device.instances.get(record.instance, ())
        detail = f"{f'at {where}, ' if where else ''}{lead}{self._describe(record)}"
        xid, pci = record.code if harmless else None, self._address(record.pci)
        detail, time = clipped(detail, LONGEST_DETAIL), self.epoch + now
        self.gpu_events.add(key, GpuEvent(detail, time, device.uuid, pci, xid, instances), now)

    def _describe(self, record: Record) -> str:
        return described(record, self.policy)


def _states_ruled_out(gpu: GpuStatus) -> set[Code]:
    absent = {
        Code.GPU_LOST: gpu.health is Health.RESPONDING,
        Code.MEMORY_FAILED: gpu.memory_failed is False,
        Code.XID: gpu.recovery is not None and gpu.recovery not in RESET_OR_REBOOT,
    }
    return {code for code, is_absent in absent.items() if is_absent}


def _ends_a_recovery(record: Record) -> bool:
    change = recovery_change(record.code, record.text) if record.topic is Topic.XID else None
    return bool(change and change[0] in RESET_OR_REBOOT and change[1] == 0)


def _with_evidence(fault: Fault, lesser: Fault) -> Fault:
    """Return the fault, with the XID of a less severe fault on the same GPU added as evidence."""
    others = {it.xid: it for it in fault.other_xids if it.xid != fault.xid}
    if lesser.xid not in (None, fault.xid, *others) and len(others) < _MOST_XIDS:
        assert lesser.xid is not None
        others[lesser.xid] = XidEvidence(lesser.xid, lesser.detail, lesser.time)
    return replace(fault, other_xids=tuple(sorted(others.values(), key=lambda it: it.time)))
