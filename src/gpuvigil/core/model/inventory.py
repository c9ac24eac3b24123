"""What should exist, as a platform tells it, before any exporter is asked."""

from collections.abc import Collection
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.restart_targets import RestartTargets
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.text import listed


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
    """The commands that remedies quote. The defaults fit NVIDIA's packages on a plain host."""

    where: str = "On that node:"
    exporter_log: str = "journalctl -u nvidia-dcgm-exporter -n 50"
    restart_exporter: str = "sudo systemctl restart nvidia-dcgm-exporter"
    restart_hostengine: str | None = "sudo systemctl try-restart nvidia-dcgm"
    """None where the hostengine is known to run inside the exporter."""
    ask_hostengine: str = "dcgmi discovery -l"
    ask_driver: str = "nvidia-smi -L"
    state_count: str = "--expect-gpus N"


class Exporter(Struct, frozen=True):
    url: str
    collect_interval: float | None = None
    """The exporter's own setting, where the platform can read it."""
    pod: str | None = None
    observed_interval: float = 0.0
    """Set once it was seen to collect much less often than we were told."""


class Agent(Struct, frozen=True):
    url: str
    """With no path, or only what comes before its routes."""
    host: str = ""
    """What it must call itself, for its signature to count."""
    is_ours: bool = False
    """The platform vouches for it."""
    only_sign_of_gpus: bool = False


class SavedPage(Struct, frozen=True):
    result: Page | Failure


class KnownGpu(Struct, frozen=True):
    """A GPU that the platform can name, by UUID or by PCI address."""

    uuid: str = ""
    model: str = ""
    pci: str = ""


class ReportedCount(Struct, frozen=True):
    """A count of GPUs, and who says so."""

    count: int
    source: str


class Unavailability(Struct, frozen=True):
    """Why no data is expected from a node: it is excluded, down or paused."""

    state: State
    reason: str

    def __str__(self) -> str:
        return f"it is {self.state}: {self.reason}"


class Node(Struct, frozen=True):
    name: str
    source: Exporter | SavedPage | None = None
    expected: int | None = None
    expected_from: str | None = None
    expected_may_be_shares: bool = False
    """The count is of schedulable units, and nothing says whether GPUs are time-sliced."""
    higher_count: ReportedCount | None = None
    """A reason to think that the expected count has shrunk along with a fault."""
    known_gpus: tuple[KnownGpu, ...] = ()
    unavailable: Unavailability | None = None
    starting: str | None = None
    """What has only just started. If the node is dark, it is then paused and not blind."""
    findings: tuple[Finding, ...] = ()
    """What the platform itself shows to be wrong."""
    suspects: tuple[Finding, ...] = ()
    """Causes that count only if the node turns out to be dark: data beats status."""
    runbook: Runbook = Runbook()
    machine: str = ""
    """Changes when the node is replaced by another of the same name."""
    partly_hidden: bool = False
    """Some GPUs are out of the exporter's sight on purpose."""
    restart_targets: RestartTargets = RestartTargets()
    count_is_stated: bool = False
    """By the user, whose word nothing corrects."""
    agent: Agent | None = None
    """One that is known to be there. Any exporter may turn out to be one, too."""


class Inventory(Struct, frozen=True):
    platform: str
    detected_by: str
    nodes: tuple[Node, ...]
    findings: tuple[Finding, ...] = ()


def narrowed(inventory: Inventory, names: Collection[str]) -> Inventory:
    """Only the named nodes, or all if none is named."""
    if not names:
        return inventory
    unknown = set(names) - {node.name for node in inventory.nodes}
    # An inventory with findings is incomplete, and says why itself.
    if unknown and not inventory.findings:
        raise InputError(f"--node: there is no GPU node named {listed(sorted(unknown))}")
    return replace(inventory, nodes=tuple(node for node in inventory.nodes if node.name in names))
