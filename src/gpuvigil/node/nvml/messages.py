"""The messages between the agent's main process and a worker, sent as lines of JSON."""

from msgspec import Struct

from gpuvigil.core.model.agent_report import DriverState, Health

Values = dict[str, int | float | str]
Shares = dict[str, dict[str, int]]
"""For each field, the value of each pod on the GPU, by "namespace/name"."""


class Source(Struct, frozen=True):
    """How NVML gives one of DCGM's fields: a row of nvml_fields.csv."""

    field: str
    function: str
    argument: int | None = None
    member: str = ""
    conversion: str = ""
    per_instance: bool = False
    requested_as: tuple[str, ...] = ()
    """The names in the counters file that need it. Empty if only the agent itself needs it."""
    for_checks: bool = False
    """Only the checks need it, so a failure says nothing about whether the GPU answers."""

    @property
    def is_text(self) -> bool:
        return self.conversion in ("text", "brand")


class Setup(Struct, frozen=True, tag=True):
    library: str
    sources: tuple[Source, ...]
    events: bool
    shares_from: str | None = None
    """The host's root, if each pod's share is wanted."""


class SampleRequest(Struct, frozen=True, tag=True):
    skip: tuple[int, ...] = ()
    only: int | None = None


class Counted(Struct, frozen=True, tag=True):
    gpus: int
    version: str


class GpuReadStarted(Struct, frozen=True, tag=True):
    """Sent before a GPU is read. A hang or crash after it is blamed on this GPU."""

    index: int


class Instance(Struct, frozen=True):
    id: int
    profile: str
    uuids: tuple[str, ...]
    """One for each compute instance in it."""
    values: Values
    shares: Shares = {}


class Identity(Struct, frozen=True):
    uuid: str
    bus_id: str
    model: str
    minor: int | None
    serial: str = ""


class Reading(Struct, frozen=True, tag=True):
    """A field that is unsupported is in neither `values` nor `failed`."""

    index: int
    health: Health
    began: float
    """A monotonic time, which all processes share."""
    identity: Identity | None = None
    detail: str = ""
    values: Values = {}
    failed: dict[str, int] = {}
    instances: tuple[Instance, ...] = ()
    sends_events: bool = False
    needs_reset: bool = False
    shares: Shares = {}


class Done(Struct, frozen=True, tag=True):
    pass


class Ended(Struct, frozen=True, tag=True):
    state: DriverState
    detail: str


class NvmlEvent(Struct, frozen=True, tag=True):
    """An NVML event. Without an XID, it only means that a poll would show a change."""

    gpu: Identity | None = None
    xid: int | None = None
    instance: int | None = None


Answer = Counted | GpuReadStarted | Reading | Done | Ended
