"""What should exist, as a platform tells it, before any exporter is asked."""

from enum import StrEnum

from msgspec import Struct

from gpuvigil.core.findings import Finding
from gpuvigil.core.scrape import Failure, Page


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


class Exporter(Struct, frozen=True):
    url: str
    collect_interval: float | None = None
    """The exporter's own setting, where the platform can read it."""


class SavedPage(Struct, frozen=True):
    result: Page | Failure


class KnownGpu(Struct, frozen=True):
    """A GPU that the platform can name, by UUID or by PCI address."""

    uuid: str = ""
    model: str = ""
    pci: str = ""


class Absence(Struct, frozen=True):
    """Why no data is expected from a node: it is excluded, down or paused."""

    state: State
    reason: str


class Node(Struct, frozen=True):
    name: str
    source: Exporter | SavedPage | None = None
    expected: int | None = None
    expected_from: str | None = None
    known_gpus: tuple[KnownGpu, ...] = ()
    absence: Absence | None = None
    findings: tuple[Finding, ...] = ()
    """What the platform itself shows to be wrong."""
    suspects: tuple[Finding, ...] = ()
    """Causes that count only if the node turns out to be dark: data beats status."""
    runbook: Runbook = Runbook()


class Inventory(Struct, frozen=True):
    platform: str
    detected_by: str
    nodes: tuple[Node, ...]
    findings: tuple[Finding, ...] = ()
