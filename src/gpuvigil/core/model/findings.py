"""The codes of all findings, and the kind of each: gpu, monitoring, sight or note."""

from enum import StrEnum

from msgspec import Struct


class Kind(StrEnum):
    GPU = "gpu"
    MONITORING = "monitoring"
    SIGHT = "sight"
    NOTE = "note"


class Code(StrEnum):
    """In the order of reports: the most severe first, and a cause before its symptoms."""

    kind: Kind

    def __new__(cls, name: str, kind: Kind) -> "Code":
        code = str.__new__(cls, name)
        code._value_ = name
        code.kind = kind
        return code

    GPU_LOST = "gpu-lost", Kind.GPU
    XID = "xid", Kind.GPU
    MEMORY_FAILED = "memory-failed", Kind.GPU
    DRIVER_HUNG = "driver-hung", Kind.GPU
    CHECK_FAILED = "check-failed", Kind.GPU

    PAUSED_TOO_LONG = "paused-too-long", Kind.MONITORING
    DRIVER_NOT_READY = "driver-not-ready", Kind.MONITORING
    HOSTENGINE_BLIND = "hostengine-blind", Kind.MONITORING
    EXPORTER_MISSING = "exporter-missing", Kind.MONITORING
    EXPORTER_RESTARTING = "exporter-restarting", Kind.MONITORING
    EXPORTER_DOWN = "exporter-down", Kind.MONITORING
    EXPORTER_HUNG = "exporter-hung", Kind.MONITORING
    EXPORTER_EMPTY = "exporter-empty", Kind.MONITORING
    EXPORTER_FROZEN = "exporter-frozen", Kind.MONITORING
    GPU_MISSING = "gpu-missing", Kind.MONITORING
    FIELD_MISSING = "field-missing", Kind.MONITORING
    VALUE_WRONG = "value-wrong", Kind.MONITORING
    EXPORTER_LEAKING = "exporter-leaking", Kind.MONITORING
    PAGE_REJECTED = "page-rejected", Kind.MONITORING
    NOT_SCRAPED = "not-scraped", Kind.MONITORING

    NO_ACCESS = "no-access", Kind.SIGHT
    NOT_METRICS = "not-metrics", Kind.SIGHT
    SAMPLED_ONLY = "sampled-only", Kind.SIGHT
    COUNT_SUSPECT = "count-suspect", Kind.SIGHT
    NO_GPUS_FOUND = "no-gpus-found", Kind.SIGHT
    AGENT_UNHEARD = "agent-unheard", Kind.SIGHT
    FAULTS_UNKNOWN = "faults-unknown", Kind.SIGHT
    LEDGER_UNUSABLE = "ledger-unusable", Kind.SIGHT
    LIST_UNUSABLE = "list-unusable", Kind.SIGHT
    FLEET_TOO_LARGE = "fleet-too-large", Kind.SIGHT
    UNDECIDED = "undecided", Kind.SIGHT

    FAULT_RELEASED = "fault-released", Kind.NOTE
    POLICY_INVALID = "policy-invalid", Kind.NOTE
    FRESHNESS_UNKNOWN = "freshness-unknown", Kind.NOTE
    COUNT_UNKNOWN = "count-unknown", Kind.NOTE
    XID_SEEN = "xid-seen", Kind.NOTE
    EXPORTER_SLOW = "exporter-slow", Kind.NOTE
    EXPORTER_FLAKY = "exporter-flaky", Kind.NOTE
    MEMORY_UNKNOWN = "memory-unknown", Kind.NOTE
    VALUE_IMPOSSIBLE = "value-impossible", Kind.NOTE
    MIG_MEMORY_MISSING = "mig-memory-missing", Kind.NOTE
    UNGUARDED = "unguarded", Kind.NOTE


RANK = {code: rank for rank, code in enumerate(Code)}
ABOUT_THE_AGENT = frozenset({Code.AGENT_UNHEARD, Code.FAULTS_UNKNOWN})
"""These findings are not about the exporter, so they neither start nor delay its repair."""


class Finding(Struct, frozen=True):
    """A problem, its evidence and its fix. Commands are between backticks. `gpu` is a UUID."""

    code: Code
    evidence: str
    remedy: str
    gpu: str | None = None

    @property
    def kind(self) -> Kind:
        return self.code.kind

    def sort_key(self) -> tuple[int, str, str]:
        return RANK[self.code], self.evidence, self.gpu or ""


def needs_action(remedy: str) -> bool:
    return not remedy.startswith("Nothing to do")
