"""The report that an agent serves at `/v1/report`. These types are a public format."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuvigil.core.model.check_report import CheckReport
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.gpu_name import GpuName

SCHEMA: Literal[1] = 1
LONGEST_DETAIL = 300
RECOVERY_ACTIONS = {
    0: "no recovery",
    1: "a GPU reset",
    2: "a reboot",
    3: "a drain of peer-to-peer traffic",
    4: "a drain and a reset",
    5: "a recovery of the IMEX domain",
    6: "a bus reset",
    7: "a reboot of the system",
}
RESET_OR_REBOOT = frozenset({1, 2, 4, 6, 7})

Name = Annotated[str, Meta(max_length=253)]
Detail = Annotated[str, Meta(max_length=LONGEST_DETAIL)]
Seconds = Annotated[float, Meta(gt=0)]
Xid = Annotated[int, Meta(ge=0, lt=10**9)]


class DriverState(StrEnum):
    READY = "ready"
    STARTING = "starting"
    PAUSED = "paused"
    ABSENT = "absent"
    NO_LIBRARY = "no-library"
    MISMATCH = "mismatch"
    FAILED = "failed"
    HUNG = "hung"


class Driver(Struct, frozen=True):
    state: DriverState
    detail: Detail = ""
    version: Name = ""
    load: Name = ""
    """Changes each time the kernel module is loaded within one boot. Empty if unknown."""
    since: float = 0.0


class Health(StrEnum):
    RESPONDING = "well"
    LOST = "lost"
    FAILED = "failed"
    HUNG = "hung"
    UNSEEN = "unseen"


class GpuStatus(Struct, frozen=True):
    uuid: Name
    """Empty for a GPU that only the PCI bus has shown."""
    pci: Name
    """Domain, bus and device, as the kernel log has them."""
    health: Health
    """How the GPU answers NVML. A GPU that answers can still have a fault."""
    index: int | None = None
    model: Name = ""
    detail: Detail = ""
    recovery: int | None = None
    """The recovery action that the driver asks for, if the driver reports one."""
    memory_failed: bool | None = None
    monitored: bool = False
    """Whether the agent would see an XID on this GPU."""
    serial: Name = ""
    minor: int | None = None
    """The number of its device file."""

    @property
    def device_key(self) -> str:
        return self.pci or self.uuid

    @property
    def name(self) -> GpuName:
        return GpuName("" if self.index is None else str(self.index), self.uuid, self.pci)

    @property
    def is_healthy(self) -> bool:
        waits = self.recovery in RESET_OR_REBOOT
        return self.health is Health.RESPONDING and not waits and not self.memory_failed


class XidEvidence(Struct, frozen=True):
    xid: Xid
    detail: Detail
    time: float


class Fault(
    Struct,
    frozen=True,
    omit_defaults=True,
    rename={"recovery_evidence": "proof", "recovered": "over"},
):
    """The worst fault of one GPU. With neither `gpu` nor `pci`, a fault of the whole node."""

    id: Name
    """Stays the same for one event, however many log lines it causes."""
    code: Code
    detail: Detail
    time: float
    gpu: Name = ""
    pci: Name = ""
    xid: Xid | None = None
    boot: Name = ""
    load: Name = ""
    reset_asked: bool = False
    """NVML's recovery action has been a reset or a reboot."""
    recovery_evidence: Detail = ""
    """Why the fault may be fixed, such as a reboot."""
    recovered: bool = False
    """The GPU has been healthy since that evidence."""
    other_xids: Annotated[tuple[XidEvidence, ...], Meta(max_length=1024)] = ()
    """The GPU's other fatal XIDs, oldest first: the first line of each code."""
    after_reboot: bool = False
    """The GPU had a fault before the last reboot, and has not been healthy since."""
    index: int | None = None
    dra_device: Name = ""
    """The receiver of a report fills in these two."""
    check: Name = ""
    """Set for `check-failed`. An agent reports no such fault: an older watch would reject it."""

    def __post_init__(self) -> None:
        if self.code.kind is not Kind.GPU:
            raise ValueError(f"{self.code} is not a GPU fault")

    @property
    def device_key(self) -> str:
        return self.pci or self.gpu

    @property
    def what(self) -> str:
        """Its check's name, or else its code."""
        return self.check or self.code.value

    @property
    def gpu_name(self) -> GpuName:
        index = "" if self.index is None else str(self.index)
        return GpuName(index, self.gpu, self.pci, self.dra_device)


class GpuEvent(Struct, frozen=True, omit_defaults=True):
    """An event that is reported as a note, and is not a fault."""

    detail: Detail
    time: float
    gpu: Name = ""
    pci: Name = ""
    harmless_xid: Xid | None = None
    instances: tuple[Name, ...] | None = None
    """The UUIDs of the MIG devices that it is about. None for the whole GPU."""


class Unknown(Struct, frozen=True, omit_defaults=True):
    """A reason why a GPU could have a fault that the agent does not report."""

    cause: Name
    """An `UnknownCause`, or a value that a later release has added."""
    detail: Detail
    id: Name = ""
    """Set for a past event, which `release` can acknowledge. Empty for a lasting problem."""
    gpu: Name = ""
    pci: Name = ""
    boot: Name = ""
    load: Name = ""


class KernelLine(Struct, frozen=True):
    """A recent message of the kernel about a GPU or an NVSwitch, as it was logged."""

    time: float
    pci: Name
    text: Detail


class UnknownCause(StrEnum):
    LOG_UNREAD = "log-unread"
    LOG_GAP = "log-gap"
    LINE_UNKNOWN = "line-unknown"
    OLD_XID = "old-xid"
    GPU_UNKNOWN = "gpu-unknown"
    STATE_LOST = "state-lost"
    STATE_UNSAVED = "state-unsaved"


class AgentReport(Struct, frozen=True, rename={"gpu_events": "sightings"}):
    """Times are Unix timestamps from the agent's clock."""

    schema: Literal[1]
    node: Name
    nonce: Name
    sequence: int
    """Changes whenever the report has something new."""
    time: float
    boot: Name
    interval: Seconds
    max_age: Seconds
    """The agent serves no value that is older than this."""
    expected: Annotated[int, Meta(ge=0, le=1024)] | None
    """GPUs on the PCI bus."""
    driver: Driver
    gpus: Annotated[tuple[GpuStatus, ...], Meta(max_length=1024)]
    faults: Annotated[tuple[Fault, ...], Meta(max_length=1024)] = ()
    gpu_events: Annotated[tuple[GpuEvent, ...], Meta(max_length=1024)] = ()
    unknowns: Annotated[tuple[Unknown, ...], Meta(max_length=1024)] = ()
    passed_through: Annotated[int, Meta(ge=0, le=1024)] = 0
    """GPUs that are bound to vfio for virtual machines. `expected` does not count them."""
    policy_error: Detail = ""
    """Why the agent's policy file could not be reloaded."""
    checks: CheckReport | None = None
    """None means that the agent does not check, and never that the checks pass."""
    kernel_lines: Annotated[tuple[KernelLine, ...], Meta(max_length=1024)] = ()

    def index_of(self, uuid: str, pci: str) -> int | None:
        same = (it for it in self.gpus if (it.uuid == uuid if uuid else it.pci == pci != ""))
        return next((it.index for it in same), None)


class ReceivedReport(Struct, frozen=True):
    """An agent's report as it was received. `received_at` is on the receiver's clock."""

    report: AgentReport
    trusted: bool
    """Whether we may act on it. On a shared host, any user can listen on a free port."""
    received_at: float = 0.0


class AgentUnreachable(Struct, frozen=True):
    reason: str
