"""What comes next in a repair attempt."""

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.ledger import Attempt, Outcome
from gpuvigil.core.model.restart_targets import Role, Unit, Why
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.remediation.repair import Situation, curable_finding, is_well, obstacle
from gpuvigil.core.text import listed, span

# A hostengine that cannot be asked is taken to be up after this long.
_UNASKED_START = 30.0


class Restart(Struct, frozen=True):
    unit: Unit


class Restarted(Struct, frozen=True):
    """The unit was replaced already: by us before a crash, or by someone else."""


class Wait(Struct, frozen=True):
    awaited: str


class NextStep(Struct, frozen=True):
    seen: str


class End(Struct, frozen=True):
    outcome: Outcome
    result: str


Move = Restart | Restarted | Wait | NextStep | End


class Pace(Struct, frozen=True):
    step_timeout: float = 300.0
    grace: float = 120.0


def next_move(
    attempt: Attempt, situation: Situation, waited: float, pace: Pace, force: bool = False
) -> Move:
    """`waited` is how long the current step has taken."""
    if absence := situation.diagnosis.node.absence:
        return End(Outcome.STOPPED, str(absence))
    unit = attempt.steps[attempt.step]
    current = situation.diagnosis.node.controls.unit(unit.role)
    replaced = unit.identity is None or current is None or current.identity != unit.identity
    if not attempt.issued:
        move = Restarted() if unit.identity and replaced else _before(attempt, situation, force)
    elif not replaced:
        move = Wait(f"the old {unit.role} to stop")
    elif situation.by_agent:
        move = Wait("the new exporter, for which the agent stands in")
    elif unit.role is Role.HOSTENGINE:
        move = _after_hostengine(attempt, situation, waited, pace)
    else:
        move = _after_exporter(situation.diagnosis, waited, pace)
    return overdue(move, waited, pace)


def overdue(move: Move, waited: float, pace: Pace) -> Move:
    if isinstance(move, Wait) and waited > pace.step_timeout:
        return End(Outcome.FAILED, f"waited {span(pace.step_timeout)} in vain for {move.awaited}")
    return move


def _before(attempt: Attempt, situation: Situation, force: bool) -> Move:
    diagnosis = situation.diagnosis
    refusal = obstacle(situation, force)
    if refusal and refusal.why is Why.DRIVER:
        return Wait(f"the driver ({refusal.detail})")
    if refusal:
        return End(Outcome.STOPPED, refusal.detail)
    if Code.UNDECIDED in diagnosis.problems:
        return Wait("a clear look at the exporter")
    # A leak is gone from a process that has only just begun to watch, but not from the exporter.
    if is_well(diagnosis) and attempt.code != Code.EXPORTER_LEAKING:
        return End(Outcome.CURED, "it is well without a restart of the exporter")
    if any(code.kind is Kind.SIGHT for code in diagnosis.exporter_problems) and not force:
        return Wait("access to the exporter")
    if attempt.step and situation.engine_gpus == 0:
        return Wait("the hostengine to list its GPUs")
    return Restart(attempt.steps[attempt.step])


def _after_hostengine(attempt: Attempt, situation: Situation, waited: float, pace: Pace) -> Move:
    diagnosis = situation.diagnosis
    if Role.HOSTENGINE not in diagnosis.node.controls.running:
        return Wait("the new hostengine to start")
    if situation.engine and situation.engine.gpus:
        return NextStep(situation.engine.detail)
    unaskable = situation.engine_gpus is None and not attempt.engine_answers
    started = waited >= min(_UNASKED_START, pace.step_timeout / 2)
    if unaskable and started and Code.HOSTENGINE_BLIND not in diagnosis.problems:
        return NextStep("the hostengine runs again, though it cannot be asked from here")
    said = f" ({situation.engine.detail})" if situation.engine else ""
    return Wait(f"the hostengine to list its GPUs{said}")


def _after_exporter(diagnosis: Diagnosis, waited: float, pace: Pace) -> Move:
    if is_well(diagnosis):
        fresh = sum(bool(device.fresh) for device in diagnosis.devices)
        return End(Outcome.CURED, f"{fresh} of {len(diagnosis.devices)} GPUs are proven fresh")
    finding = curable_finding(diagnosis)
    if finding and waited >= pace.grace and not diagnosis.node.starting:
        return End(Outcome.FAILED, f"it is still {finding.code}: {finding.evidence}")
    return Wait(f"fresh, complete data ({listed(sorted(diagnosis.problems)) or 'none yet'})")
