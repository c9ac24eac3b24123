"""Whether restarts can help a node, and which ones."""

from collections.abc import Sequence

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.ledger import Attempt, Outcome
from gpuvigil.core.model.restart_targets import AGENT_NEEDS_NO_RESTART, Refusal, Role, Unit, Why
from gpuvigil.core.monitoring.causes import EngineAnswer
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.text import listed

_WORTH_ONE_TRY = (Code.FIELD_MISSING, Code.VALUE_WRONG)
CURABLE = frozenset(
    {
        Code.HOSTENGINE_BLIND,
        Code.EXPORTER_DOWN,
        Code.EXPORTER_HUNG,
        Code.EXPORTER_EMPTY,
        Code.EXPORTER_FROZEN,
        Code.GPU_MISSING,
        Code.EXPORTER_LEAKING,
        *_WORTH_ONE_TRY,
    }
)


class Situation(Struct, frozen=True):
    """One node, as last looked at."""

    diagnosis: Diagnosis
    engine: EngineAnswer | None = None
    doubted: bool = False
    """Earlier looks showed a GPU that may be dead, and nothing has cleared it."""
    vouched: frozenset[str] = frozenset()
    """The GPUs that a trusted agent finds sound."""
    by_agent: bool = False

    @property
    def engine_gpus(self) -> int | None:
        return self.engine.gpus if self.engine else None

    @property
    def due(self) -> int:
        return max(self.diagnosis.node.expected or 0, len(self.diagnosis.devices))

    @property
    def exporter_is_well(self) -> bool:
        return not self.by_agent and is_well(self.diagnosis)

    @property
    def has_a_witness(self) -> bool:
        """Whether an agent says that none of the node's GPUs is dead."""
        known = {device.uuid for device in self.diagnosis.devices}
        return known <= self.vouched and len(self.vouched) >= max(self.due, 1)


class Plan(Struct, frozen=True):
    finding: Finding
    steps: tuple[Unit, ...]

    def __str__(self) -> str:
        return "restart " + ", then ".join(f"the {it.role} {it.name}" for it in self.steps)


def curable_finding(diagnosis: Diagnosis) -> Finding | None:
    """The gravest one."""
    problems = diagnosis.problems
    # Only a blind hostengine explains a crash loop in a way that a restart can mend.
    if Code.EXPORTER_RESTARTING in problems and Code.HOSTENGINE_BLIND not in problems:
        return None
    curable = (finding for finding in diagnosis.findings if finding.code in CURABLE)
    return min(curable, key=Finding.sort_key, default=None)


def plan(
    situation: Situation, past: Sequence[Attempt], person: bool = False, force: bool = False
) -> Plan | Refusal | None:
    """`past` is the node's attempts of the last week. None if there is nothing to cure."""
    diagnosis = situation.diagnosis
    controls = diagnosis.node.controls
    finding = curable_finding(diagnosis)
    if not finding:
        return None
    if refusal := obstacle(situation, force):
        return refusal
    failed = [attempt for attempt in past if attempt.outcome is Outcome.FAILED]
    if (
        finding.code in _WORTH_ONE_TRY
        and not person
        and any((it.code, it.finding) == (finding.code, finding.evidence) for it in failed)
    ):
        return Refusal(Why.TRIED_ONCE, "a restart did not help, and another will not either")

    exporter, engine = controls.unit(Role.EXPORTER), controls.unit(Role.HOSTENGINE)
    blind = finding.code is Code.HOSTENGINE_BLIND
    if not exporter or (blind and controls.engine_is_apart and not engine):
        role = Role.HOSTENGINE if exporter else Role.EXPORTER
        return Refusal(Why.NOT_OURS, f"we have no way to restart its {role}")
    unasked = finding.code is Code.EXPORTER_EMPTY and situation.engine_gpus is None
    # With a witness, a GPU that is missing can be one that the hostengine lacks.
    lacks_one = (
        finding.code is Code.GPU_MISSING and 0 < (situation.engine_gpus or 0) < situation.due
    )
    # A hostengine lists its GPUs from a cache, so it can be frozen and still look well.
    exporter_was_not_it = bool(past) and past[-1].failure_stands
    both = engine and (
        blind or unasked or lacks_one or exporter_was_not_it or diagnosis.may_be_hung
    )
    return Plan(finding, (engine, exporter) if engine and both else (exporter,))


def obstacle(situation: Situation, force: bool = False) -> Refusal | None:
    """What forbids any restart on the node just now."""
    diagnosis = situation.diagnosis
    node, problems = diagnosis.node, diagnosis.problems
    if faults := sorted(code for code in problems if code.kind is Kind.GPU):
        return Refusal(Why.FAULTY, f"it has {listed(faults)}, and a new exporter may not start")
    if node.absence:
        return Refusal(Why.PAUSED, str(node.absence))
    if node.controls.veto:
        return node.controls.veto
    if Code.DRIVER_NOT_READY in problems:
        return Refusal(Why.DRIVER, "its driver is not ready")
    if situation.by_agent:
        return AGENT_NEEDS_NO_RESTART
    doubted = situation.doubted and not situation.has_a_witness
    if not force and (doubted or may_have_a_dead_gpu(situation)):
        return Refusal(
            Why.NO_WITNESS,
            "one of its GPUs may be dead or hung, and then a new exporter may not start; "
            "if `nvidia-smi -L` lists them all, run `gpuvigil repair --force`",
        )
    return None


def may_have_a_dead_gpu(situation: Situation) -> bool:
    diagnosis = situation.diagnosis
    if not diagnosis.exporter_problems or situation.has_a_witness:
        return False
    if diagnosis.may_be_hung:
        return True
    gappy = {it.gpu for it in diagnosis.findings if it.code is Code.FIELD_MISSING}
    # The hostengine's cached list still has a GPU that froze, so it is no witness for that.
    still = {
        device.fresh is False or (device.uuid in gappy and not device.fresh)
        for device in diagnosis.devices
        if device.exported
    }
    if still == {True, False} or Code.COUNT_SUSPECT in diagnosis.problems:
        return True
    return Code.GPU_MISSING in diagnosis.problems and (situation.engine_gpus or 0) < situation.due


def is_well(diagnosis: Diagnosis) -> bool:
    exported = any(device.exported for device in diagnosis.devices)
    return exported and diagnosis.exporter_problems <= {Code.NOT_SCRAPED, Code.PAGE_REJECTED}
