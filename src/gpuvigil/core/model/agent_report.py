"""What an agent says about its node. These types are the contract of `/v1/report`."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuvigil.core.model.findings import Code, Kind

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
    """Differs after each load of the module within one boot. Empty if not known."""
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
    """How it answers NVML. One that answers well can still have a fault."""
    index: int | None = None
    model: Name = ""
    detail: Detail = ""
    recovery: int | None = None
    """The recovery action that the driver asks for, if it tells."""
    memory_failed: bool | None = None
    monitored: bool = False
    """Whether its XIDs would be seen."""

    @property
    def device_key(self) -> str:
        return self.pci or self.uuid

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
    """The worst that is known of one GPU; with neither `gpu` nor `pci`, of the whole node."""

    id: Name
    """The same for as long as it is one event, however many lines tell of it."""
    code: Code
    detail: Detail
    time: float
    gpu: Name = ""
    pci: Name = ""
    xid: Xid | None = None
    boot: Name = ""
    load: Name = ""
    reset_asked: bool = False
    """The polled recovery action has been a reset or a reboot."""
    recovery_evidence: Detail = ""
    """Why it may be over."""
    recovered: bool = False
    """The GPU has been sound since that proof."""
    other_xids: Annotated[tuple[XidEvidence, ...], Meta(max_length=1024)] = ()
    """The GPU's other fatal XIDs, oldest first: the first line of each code."""

    def __post_init__(self) -> None:
        if self.code.kind is not Kind.GPU:
            raise ValueError(f"{self.code} is no fault of a GPU")

    @property
    def device_key(self) -> str:
        return self.pci or self.gpu


class GpuEvent(Struct, frozen=True, omit_defaults=True):
    """Worth a note, and no fault."""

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
    """One of `Cause`, or one that a later release has added."""
    detail: Detail
    id: Name = ""
    """Set for an event of the past, which `release` can accept. Empty for a lasting state."""
    gpu: Name = ""
    pci: Name = ""
    boot: Name = ""
    load: Name = ""


class UnknownCause(StrEnum):
    LOG_UNREAD = "log-unread"
    LOG_GAP = "log-gap"
    LINE_UNKNOWN = "line-unknown"
    OLD_XID = "old-xid"
    GPU_UNKNOWN = "gpu-unknown"
    STATE_LOST = "state-lost"
    STATE_UNSAVED = "state-unsaved"


class AgentReport(Struct, frozen=True, rename={"gpu_events": "sightings"}):
    """Times are seconds since the epoch, by the agent's clock."""

    schema: Literal[1]
    node: Name
    nonce: Name
    sequence: int
    """Changes with any news."""
    time: float
    boot: Name
    interval: Seconds
    max_age: Seconds
    """An older value is not served."""
    expected: Annotated[int, Meta(ge=0, le=1024)] | None
    """GPUs on the PCI bus."""
    driver: Driver
    gpus: Annotated[tuple[GpuStatus, ...], Meta(max_length=1024)]
    faults: Annotated[tuple[Fault, ...], Meta(max_length=1024)] = ()
    gpu_events: Annotated[tuple[GpuEvent, ...], Meta(max_length=1024)] = ()
    unknowns: Annotated[tuple[Unknown, ...], Meta(max_length=1024)] = ()


class ReceivedReport(Struct, frozen=True):
    """A report, as it was heard. `heard_at` is on the hearer's clock."""

    report: AgentReport
    trusted: bool
    """Whether it may be acted on: on a shared host, anyone can bind a free port."""
    received_at: float = 0.0


class AgentUnreachable(Struct, frozen=True):
    reason: str
