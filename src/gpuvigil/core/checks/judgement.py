"""What the checks say about a node, after like nodes, the policy and releases are applied."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.check_report import CheckResult, Severity, result_id_of, subject_id
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.gpu_name import GpuName


class CheckFinding(Struct, frozen=True):
    """Something that a check finds wrong, with the severity that is in force."""

    result: CheckResult
    severity: Severity
    evidence: str
    """It names a port or a switch, but no GPU."""
    remedy: str
    gpu_name: GpuName | None
    may_quarantine: bool = False
    """It is `failed`, and comes from the source of the node's other faults."""
    is_released: bool = False

    @property
    def check(self) -> str:
        return self.result.check

    @property
    def gpu(self) -> str | None:
        return self.result.part.gpu or None

    @property
    def part(self) -> str:
        return str(self.gpu_name or self.result.part.label or "the node")

    @property
    def fix(self) -> str:
        return CHECKS[self.check].fix if self.check in CHECKS else self.remedy

    @property
    def described(self) -> str:
        return f"{self.gpu_name}: {self.evidence}" if self.gpu_name else self.evidence

    @property
    def code(self) -> Code:
        return CHECKS[self.check].code if self.check in CHECKS else Code.CHECK_FAILED

    @property
    def detail(self) -> str:
        """The detail of its fault."""
        return f"{self.check}: {self.evidence}" if self.code is Code.CHECK_FAILED else self.evidence

    @property
    def finding(self) -> Finding | None:
        """Its `gpu` finding, or the note that it was released."""
        evidence = f"{self.gpu_name}: {self.detail}" if self.gpu_name else self.detail
        if self.is_released:
            evidence += "; a person has released it, so the GPU can get work"
            return Finding(Code.FAULT_RELEASED, evidence, self.remedy, self.gpu)
        if self.severity is Severity.FAILED and not self.result.has_fault:
            return Finding(self.code, evidence, self.remedy, self.gpu)
        return None


class Judgement(Struct, frozen=True):
    found: tuple[CheckFinding, ...] = ()
    skipped: tuple[str, ...] = tuple(CHECKS)
    lacking_fields: tuple[str, ...] = ()
    """The skipped checks for which the exporter's page has no field."""
    passed: Mapping[str, tuple[str, ...]] = {}
    """As in a CheckReport, from the source of the node's other faults."""
    not_failed: frozenset[str] = frozenset()
    """The checks that the policy does not treat as `failed`."""
    accepted: frozenset[str] = frozenset()

    @property
    def degraded(self) -> list[CheckFinding]:
        return [it for it in self.found if it.severity is Severity.DEGRADED]

    def has_ended(self, result_id: str) -> bool:
        """Return whether the comparison that gave this result passes now."""
        subject = result_id.rpartition("-")[0]
        passed = ((check, key) for check, keys in self.passed.items() for key in keys)
        return any(subject_id(*it) == subject for it in passed)

    def clears(self, fault: Fault, gpu: str) -> bool:
        """Return whether a fault's check passes now. `gpu` is the GPU that is in its place."""
        if gpu != fault.gpu:
            return gpu in self.passed.get(fault.check, ())
        return self.has_ended(result_id_of(fault.id))


def check_changes(node: str, before: Judgement, after: Judgement) -> Iterator[Event]:
    """Yield an event for each degraded part that has come or gone. A failed one has a finding."""
    old, new = (
        {(it.check, it.result.part.key): it for it in each.degraded} for each in (before, after)
    )
    still_found = {(it.check, it.result.part.key) for it in after.found}
    for subject, it in old.items():
        if subject not in still_found:
            yield Event(EventType.CLEARED, node, it.check, f"ended: {it.described}")
    for subject, it in new.items():
        if subject not in old:
            yield Event(EventType.RAISED, node, it.check, it.described, remedy=it.remedy)
