"""Decides whether restarts can fix a node's monitoring, and what to restart."""

import shlex
from collections.abc import Sequence

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.ledger import Attempt, Outcome
from gpuvigil.core.model.restart_targets import (
    AGENT_NEEDS_NO_RESTART,
    Component,
    Refusal,
    Role,
    SkipReason,
)
from gpuvigil.core.monitoring.causes import HostengineStatus
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.text import listed

_WORTH_ONE_TRY = (Code.FIELD_MISSING, Code.VALUE_WRONG)
REPAIRABLE = frozenset(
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


class RepairContext(Struct, frozen=True):
    """What the last check of a node found, as a repair decision needs it."""

    diagnosis: Diagnosis
    hostengine: HostengineStatus | None = None
    suspected_dead: bool = False
    """Earlier checks showed a GPU that may be dead, and nothing has cleared it."""
    confirmed_healthy: frozenset[str] = frozenset()
    """The GPUs that a trusted agent reports as healthy."""
    by_agent: bool = False

    @property
    def hostengine_gpus(self) -> int | None:
        return self.hostengine.gpus if self.hostengine else None

    @property
    def due(self) -> int:
        return max(self.diagnosis.node.expected or 0, len(self.diagnosis.devices))

    @property
    def has_working_exporter(self) -> bool:
        return not self.by_agent and exporter_works(self.diagnosis)

    @property
    def agent_confirms_all_gpus(self) -> bool:
        """Whether an agent says that none of the node's GPUs is dead."""
        known = {device.uuid for device in self.diagnosis.devices}
        return known <= self.confirmed_healthy and len(self.confirmed_healthy) >= max(self.due, 1)


class RepairPlan(Struct, frozen=True):
    finding: Finding
    steps: tuple[Component, ...]

    def __str__(self) -> str:
        return "restart " + ", then ".join(f"the {it.role} {it.name}" for it in self.steps)


def repairable_finding(diagnosis: Diagnosis) -> Finding | None:
    """Return the most severe finding that a restart can fix."""
    problems = diagnosis.problems
    # A restart fixes a crash loop only if the cause is a hostengine with no GPUs.
    if Code.EXPORTER_RESTARTING in problems and Code.HOSTENGINE_BLIND not in problems:
        return None
    repairable = (finding for finding in diagnosis.findings if finding.code in REPAIRABLE)
    return min(repairable, key=Finding.sort_key, default=None)


def plan_repair(
    context: RepairContext, past: Sequence[Attempt], person: bool = False, force: bool = False
) -> RepairPlan | Refusal | None:
    """Plan a repair. `past` is the node's attempts in the last week. None if nothing needs one."""
    diagnosis = context.diagnosis
    restart_targets = diagnosis.node.restart_targets
    finding = repairable_finding(diagnosis)
    if not finding:
        return None
    if refusal := restart_blocker(context, force):
        return refusal
    failed = [attempt for attempt in past if attempt.outcome is Outcome.FAILED]
    if (
        finding.code in _WORTH_ONE_TRY
        and not person
        and any((it.code, it.finding) == (finding.code, finding.evidence) for it in failed)
    ):
        return Refusal(SkipReason.TRIED_ONCE, "a restart did not help, and another will not either")

    exporter, hostengine = (
        restart_targets.component(Role.EXPORTER),
        restart_targets.component(Role.HOSTENGINE),
    )
    blind = finding.code is Code.HOSTENGINE_BLIND
    if not exporter or (blind and restart_targets.hostengine_is_separate and not hostengine):
        role = Role.HOSTENGINE if exporter else Role.EXPORTER
        return Refusal(SkipReason.NOT_OURS, f"gpuvigil has no way to restart its {role}")
    unasked = finding.code is Code.EXPORTER_EMPTY and context.hostengine_gpus is None
    # The hostengine itself may lack the GPU that is missing from the page.
    lacks_one = (
        finding.code is Code.GPU_MISSING and 0 < (context.hostengine_gpus or 0) < context.due
    )
    # A hostengine lists its GPUs from a cache, so it can be frozen and still look healthy.
    last_repair_failed = bool(past) and past[-1].failure_stands
    both = hostengine and (
        blind or unasked or lacks_one or last_repair_failed or diagnosis.may_be_hung
    )
    return RepairPlan(finding, (hostengine, exporter) if hostengine and both else (exporter,))


def restart_blocker(context: RepairContext, force: bool = False) -> Refusal | None:
    """Return the reason why nothing may be restarted on the node now, if there is one."""
    diagnosis = context.diagnosis
    node, problems = diagnosis.node, diagnosis.problems
    if faults := sorted(code for code in problems if code.kind is Kind.GPU):
        return Refusal(
            SkipReason.FAULTY,
            f"it has {listed(faults)}, so the exporter may not start again after a restart",
        )
    if node.unavailable:
        return Refusal(SkipReason.PAUSED, str(node.unavailable))
    if node.restart_targets.blocker:
        return node.restart_targets.blocker
    if Code.DRIVER_NOT_READY in problems:
        return Refusal(SkipReason.DRIVER, "its driver is not ready")
    if context.by_agent:
        return AGENT_NEEDS_NO_RESTART
    suspected_dead = context.suspected_dead and not context.agent_confirms_all_gpus
    if not force and (suspected_dead or may_have_a_dead_gpu(context)):
        return Refusal(
            SkipReason.UNCONFIRMED,
            "one of its GPUs may be broken, and then the exporter may not start again; if "
            f"`{node.runbook.ask_driver}` lists them all, run `gpuvigil repair --force "
            f"{shlex.quote(node.name)}`",
        )
    return None


def may_have_a_dead_gpu(context: RepairContext) -> bool:
    diagnosis = context.diagnosis
    if not diagnosis.exporter_problems or context.agent_confirms_all_gpus:
        return False
    if diagnosis.may_be_hung:
        return True
    lack_fields = {it.gpu for it in diagnosis.findings if it.code is Code.FIELD_MISSING}
    # The hostengine's cached list still has a GPU that froze, so that list proves nothing here.
    still = {
        device.fresh is False or (device.uuid in lack_fields and not device.fresh)
        for device in diagnosis.devices
        if device.exported
    }
    if still == {True, False} or Code.COUNT_SUSPECT in diagnosis.problems:
        return True
    return Code.GPU_MISSING in diagnosis.problems and (context.hostengine_gpus or 0) < context.due


def exporter_works(diagnosis: Diagnosis) -> bool:
    exported = any(device.exported for device in diagnosis.devices)
    return exported and diagnosis.exporter_problems <= {Code.NOT_SCRAPED, Code.PAGE_REJECTED}
