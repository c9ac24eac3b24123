"""The result of one scrape of an exporter: a page of GPU values, or a failure."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from gpuvigil.core.model.agent_report import Fault, Unknown
from gpuvigil.core.model.check_report import CheckResult
from gpuvigil.core.model.findings import Code

ENERGY = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
POWER = "DCGM_FI_DEV_POWER_USAGE"
GPU_UTIL = "DCGM_FI_DEV_GPU_UTIL"
ENGINE_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
LAST_XID = "DCGM_FI_DEV_XID_ERRORS"
ROW_REMAP_FAILURE = "DCGM_FI_DEV_ROW_REMAP_FAILURE"
RECOVERY_ACTION = "DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION"
MIG_MODE = "DCGM_FI_DEV_MIG_MODE"

AGENT_SAMPLED_AT = "gpuvigil_agent_last_sample_timestamp_seconds"

REFUSED = "connection refused"

Values = Mapping[str, float]


class Gpu(Struct, frozen=True, gc=False):
    """One physical GPU on a page. Fields have their default names. Blank values are left out."""

    uuid: str
    index: str
    model: str
    pci: str
    values: Values
    """The highest value of each field over all of the GPU's rows."""
    instances: Mapping[str, Values]
    """The same for each MIG instance, with "" for the GPU's own rows. Empty without MIG."""
    workloads: tuple[str, ...] = ()
    """The pods and jobs that its rows name."""
    serial: str = ""

    @property
    def must_change(self) -> bool:
        """Whether its values must change. Without a power sensor, energy is always 0."""
        energy = self.values.get(ENERGY)
        if energy == 0:
            return bool(self.values.get(POWER)) or not any(self.values.values())
        return energy is not None


class AgentRows(Struct, frozen=True):
    """The agent's status on its metrics page. The page is not signed, so we never act on it."""

    sampled_at: float
    """The time on the agent's clock, or 0 before the first sample."""
    expected: int
    faults: tuple[Fault, ...]
    unknowns: tuple[Unknown, ...]
    indexes: Mapping[str, int] = {}
    """The index of each GPU, by PCI address."""
    checks: tuple[CheckResult, ...] = ()

    def index_of(self, uuid: str, pci: str) -> int | None:
        return self.indexes.get(pci or uuid)


class Page(Struct, frozen=True):
    gpus: Mapping[str, Gpu]
    """By UUID."""
    other_dcgm_rows: int = 0
    """Rows of switches, links and CPUs, and those that the exporter computes itself."""
    foreign_rows: int = 0
    """Rows that are not DCGM's, such as `process_*`."""
    resident_bytes: float | None = None
    agent: AgentRows | None = None
    xid_only: Mapping[str, Gpu] = {}
    """GPUs with no value but their last XID. DCGM blanks all others after an XID 119."""
    rejected: str | None = None
    """Why Prometheus drops the whole page, if it does."""
    driver: str = ""
    vbios: str = ""
    """The versions in the rows' labels."""
    links: Mapping[str, Mapping[int, float]] = {}
    """The state of each NVLink that has a row of its own, by the UUID of its GPU."""
    switches: Mapping[str, Values] = {}
    """The fields of each NVSwitch that a check reads, by its index."""
    layout: object = None
    """While this page is kept, the exporter's next one is read faster."""


class Failure(Struct, frozen=True):
    """Why a scrape gave no page, and the finding that is raised if this continues."""

    code: Code
    reason: str
    remedy: str | None = None
    """Replaces the code's usual remedy, where the exact cause is known."""

    @classmethod
    def of_status(cls, status: int, detail: str = "") -> Self:
        reason = f"HTTP {status}: {detail}" if detail else f"HTTP {status}"
        if status >= 500:
            return cls(Code.EXPORTER_DOWN, reason)
        if status in (401, 403):
            return cls(
                Code.NO_ACCESS,
                reason,
                "Give credentials that the exporter accepts: `--username` with "
                "`--password-file`, or `--bearer-token-file`.",
            )
        if status in (407, 408, 429):
            return cls(Code.NO_ACCESS, reason)
        return cls(Code.NOT_METRICS, reason)


class Scrape(Struct, frozen=True):
    """One scrape. Times are seconds on a monotonic clock."""

    started: float
    ended: float
    result: Page | Failure
