"""An incident: one problem of one node or GPU, from its start to its end.

These types are a stored format. Codes and kinds are plain strings, so that an older release can
show new ones. Times are Unix timestamps from the ledger's clock.
"""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.model.gpu_name import GpuName
from gpuvigil.core.model.remediation import Step

FAULT, DEGRADED = Kind.GPU.value, Severity.DEGRADED.value
HARDWARE = (FAULT, DEGRADED)
KINDS = (*HARDWARE, Kind.MONITORING.value, Kind.SIGHT.value)
WHOLE_FLEET = ""
"""The node of an incident that is about no single node."""


class GpuFacts(Struct, frozen=True, omit_defaults=True, gc=False):
    """An empty string means unknown."""

    uuid: str = ""
    index: str = ""
    pci: str = ""
    dra_device: str = ""
    serial: str = ""
    model: str = ""

    def __bool__(self) -> bool:
        return bool(self.uuid or self.pci)

    @property
    def name(self) -> GpuName:
        return GpuName(self.index, self.uuid, self.pci, self.dra_device)

    def is_same(self, other: "GpuFacts") -> bool:
        if self.uuid and other.uuid:
            return self.uuid == other.uuid
        return self.pci == other.pci and bool(self) == bool(other)

    def completed(self, other: "GpuFacts") -> "GpuFacts":
        return GpuFacts(*(getattr(self, it) or getattr(other, it) for it in self.__struct_fields__))


class Workload(Struct, frozen=True, array_like=True, gc=False):
    name: str
    """`namespace/pod`, or a Slurm job id."""
    on_gpu: bool
    """False if it is only known to be on the node."""
    job_id: str = ""
    """The own id of a Slurm job whose name is that of a part, such as 123_4."""

    def __str__(self) -> str:
        return f"{self.name} (on {'that GPU' if self.on_gpu else 'its node'})"


def named(workloads: Iterable[Workload], process: str) -> str:
    return ", ".join(filter(None, (*map(str, workloads), process and f"the process {process}")))


class Action(Struct, frozen=True, array_like=True, gc=False):
    time: float
    action: str
    detail: str


class Incident(Struct, frozen=True, omit_defaults=True, gc=False):
    node: str
    code: str
    """A finding's code, or a check's name."""
    kind: str
    start: float
    evidence: str
    gpu: GpuFacts = GpuFacts()
    xid: int | None = None
    fault_id: str = ""
    pool: str = ""
    detected: float | None = None
    """When the watch saw it. None if nothing shows that it began before that."""
    end: float | None = None
    ending: str = ""
    """How it ended. While it is open: the recovery that the hold time has to confirm."""
    times: int = 1
    """More than 1 if it came back and was counted here."""
    workloads: tuple[Workload, ...] | None = None
    """None until they were looked up."""
    workloads_error: str = ""
    repeated: float | None = None
    """When it happened again, until the workloads of that time are looked up too."""
    process: str = ""
    kernel_lines: tuple[str, ...] = ()
    actions: tuple[Action, ...] = ()
    number: int = 0

    @property
    def described(self) -> str:
        return f"{self.gpu.name}: {self.evidence}" if self.gpu else self.evidence

    @property
    def affected(self) -> str:
        """Name the workloads and the process. Empty if there are none."""
        return named(self.workloads or (), self.process)

    @property
    def lookup_time(self) -> float | None:
        """The time whose workloads are still to be looked up."""
        return self.start if self.workloads is None else self.repeated

    def is_about_the_same(self, other: "Incident") -> bool:
        return self.code == other.code and self.gpu.is_same(other.gpu)

    def redacted(self) -> "Incident":
        """Return it without what only an administrator may see."""
        gpu = replace(self.gpu, serial="")
        # What a remediation has waited for can be a workload.
        actions = tuple(
            replace(it, detail="") if it.action == Step.NEEDS_PERSON else it for it in self.actions
        )
        return replace(self, gpu=gpu, actions=actions, workloads=None, process="", kernel_lines=())
