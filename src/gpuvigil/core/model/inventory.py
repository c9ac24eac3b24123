"""The nodes and GPUs that should exist, according to the platform."""

from collections.abc import Callable, Collection
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.gpu_name import GpuName
from gpuvigil.core.model.labels import Labels, Requirement, selects
from gpuvigil.core.model.restart_targets import RestartTargets
from gpuvigil.core.model.scrape import Failure, Gpu, Page
from gpuvigil.core.text import counted, listed, slot_of


class State(StrEnum):
    """A node has the first of these that applies."""

    EXCLUDED = "excluded"
    FAULTY = "faulty"
    DOWN = "down"
    PAUSED = "paused"
    BLIND = "blind"
    UNKNOWN = "unknown"
    OK = "ok"


class Runbook(Struct, frozen=True):
    """The commands that remedies show for a node. The defaults fit NVIDIA's host packages."""

    where: str = "On the node:"
    exporter_log: str = "journalctl -u nvidia-dcgm-exporter -n 50"
    restart_exporter: str = "sudo systemctl restart nvidia-dcgm-exporter"
    restart_hostengine: str | None = "sudo systemctl try-restart nvidia-dcgm"
    """None where the hostengine is known to run inside the exporter."""
    ask_hostengine: str = "dcgmi discovery -l"
    ask_driver: str = "nvidia-smi -L"
    state_count: str = "--expect-gpus N"
    as_root: str = "sudo"
    """The prefix that runs a command as root on the node."""
    nvidia_smi: str = "sudo nvidia-smi"
    stop_work: str = "Stop new jobs on the node, and wait until no job uses the GPU."
    reboot_steps: tuple[str, ...] = (
        "Stop new jobs on the node, and wait until its jobs end.",
        "On the node, run `sudo reboot`",
    )
    return_to_service: str = ""
    """A step that undoes what `stop_work` and `reboot_steps` did."""

    @property
    def list_xids(self) -> str:
        return f"{self.as_root} dmesg | gpuvigil xid -"


class Exporter(Struct, frozen=True):
    url: str
    collect_interval: float | None = None
    """The exporter's own setting, where the platform can read it."""
    pod: str | None = None
    observed_interval: float = 0.0
    """Set when the exporter collects much less often than its setting says."""


class Agent(Struct, frozen=True):
    url: str
    """The base URL, without a route such as /v1/report."""
    host: str = ""
    """The name that the agent must report, for its signature to be accepted."""
    is_ours: bool = False
    """The platform confirms that it is our agent."""
    only_sign_of_gpus: bool = False


class SavedPage(Struct, frozen=True):
    result: Page | Failure


class KnownGpu(Struct, frozen=True):
    """A GPU that the platform can name, by UUID or by PCI address."""

    uuid: str = ""
    model: str = ""
    pci: str = ""
    dra_device: str = ""


class ReportedCount(Struct, frozen=True):
    """A number of GPUs, and where it comes from."""

    count: int
    source: str


class Unavailability(Struct, frozen=True):
    """Why no data is expected from a node: it is excluded, down or paused."""

    state: State
    reason: str

    def __str__(self) -> str:
        return f"it is {self.state}: {self.reason}"


def all_passed_through(gpus: int) -> Unavailability:
    reason = f"{counted(gpus, 'GPU')} bound to vfio for virtual machines, which the host cannot see"
    return Unavailability(State.EXCLUDED, reason)


class Node(Struct, frozen=True):
    name: str
    source: Exporter | SavedPage | None = None
    expected: int | None = None
    expected_from: str | None = None
    expected_may_be_shares: bool = False
    """The count is of schedulable units, and we cannot tell whether GPUs are time-sliced."""
    higher_count: ReportedCount | None = None
    """Another source has more GPUs, so the expected count may have dropped with a fault."""
    known_gpus: tuple[KnownGpu, ...] = ()
    unavailable: Unavailability | None = None
    starting: str | None = None
    """What has just started. A node with no metrics is then `paused`, and not `blind`."""
    findings: tuple[Finding, ...] = ()
    """Problems that the platform itself reports."""
    suspects: tuple[Finding, ...] = ()
    """Possible causes. They are reported only if the node has no metrics."""
    commands: Runbook | Callable[[], Runbook] = Runbook()
    """A function saves memory, since most nodes never need a remedy."""
    machine: str = ""
    """Changes when the node is replaced by another of the same name."""
    partly_hidden: bool = False
    """Some GPUs are hidden from the exporter on purpose."""
    restart_targets: RestartTargets = RestartTargets()
    count_is_stated: bool = False
    """The user gave the count, so nothing overrides it."""
    agent: Agent | None = None
    """The node's agent, if the platform knows one. The exporter can also be an agent."""
    labels: Labels = ()
    partitions: tuple[str, ...] = ()

    @property
    def runbook(self) -> Runbook:
        return self.commands if isinstance(self.commands, Runbook) else self.commands()

    @property
    def url(self) -> str | None:
        """Its exporter's URL, if it has a live exporter."""
        return self.source.url if isinstance(self.source, Exporter) else None

    @property
    def is_excluded(self) -> bool:
        return self.unavailable is not None and self.unavailable.state is State.EXCLUDED

    def name_gpu(self, index: object, uuid: str, pci: str) -> GpuName:
        """Return the name of one of its GPUs. `index` is None or empty if it is unknown."""
        known = (it.dra_device for it in self.known_gpus if uuid and it.uuid == uuid)
        return GpuName("" if index is None else str(index), uuid, slot_of(pci), next(known, ""))

    def title(self, gpu: Gpu) -> str:
        return str(self.name_gpu(gpu.index, gpu.uuid, gpu.pci))


class Inventory(Struct, frozen=True):
    platform: str
    detected_by: str
    nodes: tuple[Node, ...]
    findings: tuple[Finding, ...] = ()
    is_a_list: bool = False
    """The user lists the nodes, so a node that leaves may be a mistake."""


def narrowed(
    inventory: Inventory, names: Collection[str], selector: Collection[Requirement] = ()
) -> Inventory:
    """Return the inventory with only the nodes that are named and selected. Raises InputError."""
    unknown = set(names) - {node.name for node in inventory.nodes}
    # An inventory with findings is incomplete, and those findings say why.
    if unknown and not inventory.findings:
        raise InputError(f"--node: there is no GPU node named {listed(sorted(unknown))}")
    nodes = tuple(node for node in inventory.nodes if is_chosen(node, names, selector))
    narrowing = ", narrowed by --selector" if selector else ""
    return replace(inventory, nodes=nodes, detected_by=inventory.detected_by + narrowing)


def is_chosen(node: Node, names: Collection[str], selector: Collection[Requirement]) -> bool:
    return (not names or node.name in names) and selects(selector, node.labels)
