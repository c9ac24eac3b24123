"""What a watch knows now, as it stores it for `gpuvigil status`.

Later releases must be able to read it, but no decision depends on it. Codes are plain strings, so
that an older release can show new ones.
"""

from msgspec import Struct

from gpuvigil.core.history.incident import Workload
from gpuvigil.core.model.agent_report import Fault

VERSION = 1
HEARTBEAT = 30.0
"""A watch writes at least this often, even if nothing has changed."""


class FindingStatus(Struct, frozen=True):
    code: str
    kind: str
    evidence: str
    remedy: str
    gpu: str | None = None


class CheckStatus(Struct, frozen=True):
    check: str
    severity: str
    gpu: str | None
    evidence: str
    remedy: str
    accepts: str = ""
    """The id of the result, if a `release` accepts it."""


class FaultStatus(Struct, frozen=True, omit_defaults=True):
    fault: Fault
    fix: str = ""
    released: bool = False
    healthy_since: float | None = None


class AffectedStatus(Struct, frozen=True):
    code: str
    gpu: str | None
    workloads: tuple[Workload, ...]
    process: str


class NodeStatus(Struct, frozen=True, omit_defaults=True):
    name: str
    state: str
    host: str = ""
    """What its agent calls the node, if that is not its name."""
    reason: str = ""
    findings: tuple[FindingStatus, ...] = ()
    faults: tuple[FaultStatus, ...] = ()
    refusal: str = ""
    refusal_detail: str = ""
    checks: tuple[CheckStatus, ...] = ()
    checks_skipped: tuple[str, ...] = ()
    affected: tuple[AffectedStatus, ...] = ()


class BudgetStatus(Struct, frozen=True):
    pool: str | None
    used: int
    most: int


class WatchStatus(Struct, frozen=True):
    version: int
    time: float
    """On the ledger's clock."""
    interval: float
    hold: float
    repair: bool
    quarantine: bool
    budgets: tuple[BudgetStatus, ...]
    findings: tuple[FindingStatus, ...]
    nodes: tuple[NodeStatus, ...]
    """The nodes that need attention, the worst first."""
    others: dict[str, tuple[str, ...]]
    """The names of all other nodes, by state."""
    history_error: str = ""
    remediate: bool = False
    is_narrowed: bool = False

    @property
    def names(self) -> set[str]:
        return {it.name for it in self.nodes}.union(*self.others.values())

    @property
    def acts(self) -> bool:
        return self.repair or self.quarantine

    def is_stale(self, now: float) -> bool:
        """Return whether a running watch would have written it again by now."""
        return now - self.time > 3 * HEARTBEAT
