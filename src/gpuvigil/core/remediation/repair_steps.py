"""Decides the next step of a repair attempt: restart, wait, go on or end."""

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.ledger import Attempt, Outcome
from gpuvigil.core.model.restart_targets import Component, Role, SkipReason
from gpuvigil.core.monitoring.detection import DEFAULT_GRACE
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.remediation.repair import (
    RepairContext,
    exporter_works,
    repairable_finding,
    restart_blocker,
)
from gpuvigil.core.text import listed, span

# If the hostengine cannot be asked, assume that it has started after this many seconds.
_UNASKED_START = 30.0


class Restart(Struct, frozen=True):
    component: Component


class Restarted(Struct, frozen=True):
    """The component was already replaced: by us before a crash, or by someone else."""


class Wait(Struct, frozen=True):
    awaited: str


class Advance(Struct, frozen=True):
    seen: str


class End(Struct, frozen=True):
    outcome: Outcome
    result: str


RepairStep = Restart | Restarted | Wait | Advance | End


class RepairTimeouts(Struct, frozen=True):
    step_timeout: float = 300.0
    grace: float = DEFAULT_GRACE


def next_step(
    attempt: Attempt,
    context: RepairContext,
    waited: float,
    timeouts: RepairTimeouts,
    force: bool = False,
) -> RepairStep:
    """Return the next step. `waited` is how long the current step has taken."""
    if unavailable := context.diagnosis.node.unavailable:
        return End(Outcome.STOPPED, str(unavailable))
    component = attempt.steps[attempt.step]
    current = context.diagnosis.node.restart_targets.component(component.role)
    replaced = (
        component.identity is None or current is None or current.identity != component.identity
    )
    if not attempt.issued:
        step = Restarted() if component.identity and replaced else _before(attempt, context, force)
    elif not replaced:
        step = Wait(f"the old {component.role} to stop")
    elif context.by_agent:
        step = Wait("the new exporter pod")
    elif component.role is Role.HOSTENGINE:
        step = _after_hostengine(attempt, context, waited, timeouts)
    else:
        step = _after_exporter(context.diagnosis, waited, timeouts)
    return overdue(step, waited, timeouts)


def overdue(step: RepairStep, waited: float, timeouts: RepairTimeouts) -> RepairStep:
    if isinstance(step, Wait) and waited > timeouts.step_timeout:
        return End(
            Outcome.FAILED,
            f"timed out after {span(timeouts.step_timeout)} while waiting for {step.awaited}",
        )
    return step


def _before(attempt: Attempt, context: RepairContext, force: bool) -> RepairStep:
    diagnosis = context.diagnosis
    refusal = restart_blocker(context, force)
    if refusal and refusal.why is SkipReason.DRIVER:
        return Wait(f"the driver ({refusal.detail})")
    if refusal:
        return End(Outcome.STOPPED, refusal.detail)
    if Code.UNDECIDED in diagnosis.problems:
        return Wait("a clear result from the exporter")
    # A watch that has just started has not measured the leak yet, but the leak is still there.
    if exporter_works(diagnosis) and attempt.code != Code.EXPORTER_LEAKING:
        return End(Outcome.REPAIRED, "it works again without a restart of the exporter")
    if any(code.kind is Kind.SIGHT for code in diagnosis.exporter_problems) and not force:
        return Wait("access to the exporter")
    if attempt.step and context.hostengine_gpus == 0:
        return Wait("the hostengine to list its GPUs")
    return Restart(attempt.steps[attempt.step])


def _after_hostengine(
    attempt: Attempt, context: RepairContext, waited: float, timeouts: RepairTimeouts
) -> RepairStep:
    diagnosis = context.diagnosis
    if Role.HOSTENGINE not in diagnosis.node.restart_targets.running:
        return Wait("the new hostengine to start")
    if context.hostengine and context.hostengine.gpus:
        return Advance(context.hostengine.detail)
    unaskable = context.hostengine_gpus is None and not attempt.hostengine_answers
    started = waited >= min(_UNASKED_START, timeouts.step_timeout / 2)
    if unaskable and started and Code.HOSTENGINE_BLIND not in diagnosis.problems:
        return Advance("the hostengine runs again, though it cannot be asked from here")
    said = f" ({context.hostengine.detail})" if context.hostengine else ""
    return Wait(f"the hostengine to list its GPUs{said}")


def _after_exporter(diagnosis: Diagnosis, waited: float, timeouts: RepairTimeouts) -> RepairStep:
    if exporter_works(diagnosis):
        fresh = sum(bool(device.fresh) for device in diagnosis.devices)
        return End(Outcome.REPAIRED, f"{fresh} of {len(diagnosis.devices)} GPUs have fresh metrics")
    finding = repairable_finding(diagnosis)
    if finding and waited >= timeouts.grace and not diagnosis.node.starting:
        return End(Outcome.FAILED, f"it is still {finding.code}: {finding.evidence}")
    return Wait(f"fresh, complete data ({listed(sorted(diagnosis.problems)) or 'none yet'})")
