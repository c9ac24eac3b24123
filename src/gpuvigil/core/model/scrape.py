"""What one look at an exporter gave."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from gpuvigil.core.model.agent_report import Fault, Unknown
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


class Gpu(Struct, frozen=True):
    """One physical GPU on a page. Fields go by their default names; a blank is left out."""

    uuid: str
    index: str
    model: str
    pci: str
    values: Values
    """The highest value of each field over all of the GPU's rows."""
    instances: Mapping[str, Values]
    """The same for each MIG instance, with "" for the GPU's own rows. Empty without MIG."""

    @property
    def has_heartbeat(self) -> bool:
        """Whether it has to move. Where nothing measures power, a counter at 0 is a filler."""
        energy = self.values.get(ENERGY)
        if energy == 0:
            return bool(self.values.get(POWER)) or not any(self.values.values())
        return energy is not None

    @property
    def title(self) -> str:
        return f"GPU {self.index or self.uuid}"


class AgentRows(Struct, frozen=True):
    """What our agent says on its page. Anyone could have written it, so it is never acted on."""

    sampled_at: float
    """By its clock. It is 0 before the first sample."""
    expected: int
    faults: tuple[Fault, ...]
    unknowns: tuple[Unknown, ...]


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


class Failure(Struct, frozen=True):
    """Why there is no page, and the finding that this becomes if it lasts."""

    code: Code
    reason: str
    remedy: str | None = None
    """Set where the cause is known well enough to beat the code's usual remedy."""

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
    """Times are seconds on any one clock that does not jump."""

    started: float
    ended: float
    result: Page | Failure
