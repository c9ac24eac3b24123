"""Starts a repair attempt and runs its steps, one at a time.

Each step is saved in the ledger before it runs, with the identity of its component. So after a
crash, or under a new leader, repeating a step does not restart anything twice. A component with no
identity is recorded as restarted first: it may be skipped, but is never repeated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.events import Emit, Event, EventType
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Actor, Attempt, Ledger, Outcome, with_attempt
from gpuvigil.core.model.restart_targets import Component, Refusal, Role
from gpuvigil.core.remediation.repair import RepairContext, RepairPlan
from gpuvigil.core.remediation.repair_steps import (
    Advance,
    End,
    RepairStep,
    RepairTimeouts,
    Restart,
    Restarted,
    Wait,
    next_step,
    overdue,
)
from gpuvigil.core.text import clipped
from gpuvigil.fleet.watch import Watch
from gpuvigil.storage.ledger_client import LedgerClient
from gpuvigil.storage.ledger_json import pack_evidence

_LONGEST_NOTE = 400


@dataclass
class RepairRunner:
    watch: Watch
    platform: Restarter
    ledger_client: LedgerClient
    emit: Emit
    timeouts: RepairTimeouts
    may_act: Callable[[], bool] = lambda: True
    is_outage: Callable[[], bool] = lambda: False
    force: bool = False
    _taken_up: dict[tuple[str, float], float] = field(default_factory=dict)

    async def begin(
        self,
        context: RepairContext,
        plan: RepairPlan,
        by: Actor,
        blocker: Callable[[Ledger], Refusal | None],
    ) -> Attempt | Refusal:
        """Save the evidence and the plan.

        `blocker` is tested on the same ledger that is written.
        """
        diagnosis = context.diagnosis
        findings = "\n".join(f"{it.code}: {it.evidence}" for it in diagnosis.findings)
        texts = {"findings": findings, **await self.platform.evidence(diagnosis.node)}
        now = self.ledger_client.clock()
        attempt = Attempt(
            diagnosis.node.name,
            by,
            plan.finding.code,
            clipped(plan.finding.evidence, _LONGEST_NOTE),
            started=now,
            steps=plan.steps,
            step_since=now,
            hostengine_answers=context.hostengine_gpus is not None,
            in_outage=self.is_outage() or by is Actor.PERSON,
            evidence=pack_evidence(texts),
        )
        refusal = None

        def add(ledger: Ledger) -> Ledger | None:
            nonlocal attempt, refusal
            attempt = replace(attempt, release=ledger.released.get(attempt.node, 0))
            refusal = blocker(ledger)
            return None if refusal else replace(ledger, attempts=(*ledger.attempts, attempt))

        await self.ledger_client.change(add)
        return refusal or attempt

    async def advance(self, attempt: Attempt) -> RepairStep:
        """Check the node again and run one step. Raises PlatformError if it cannot be recorded."""
        now = self.ledger_client.clock()
        # Time in which no process ran the attempt does not count toward its deadline.
        taken_up = self._taken_up.setdefault((attempt.node, attempt.started), now)
        waited = now - max(attempt.step_since, taken_up)
        try:
            context = await self.watch.collector.check_now(attempt.node)
            if context is None:
                step: RepairStep = End(Outcome.STOPPED, "the node is gone")
            else:
                step = next_step(attempt, context, waited, self.timeouts, self.force)
            if context and isinstance(step, Restart):
                step = await self._restart(attempt, context.diagnosis.node, step.component)
        except PlatformError as error:
            step = overdue(Wait(f"this error to end: {error}"), waited, self.timeouts)

        match step:
            case Restarted():
                await self._record(attempt, issued=True, step_since=self.ledger_client.clock())
            case Advance():
                await self._record(attempt, step=attempt.step + 1, issued=False, step_since=now)
            case End():
                await self.end(attempt, step)
        return step

    async def end(self, attempt: Attempt, end: End) -> None:
        self._taken_up.pop((attempt.node, attempt.started), None)
        result = clipped(end.result, _LONGEST_NOTE)
        in_outage = attempt.in_outage or (end.outcome is Outcome.FAILED and self.is_outage())
        ended = self.ledger_client.clock()
        if await self._record(
            attempt, outcome=end.outcome, result=result, ended=ended, in_outage=in_outage
        ):
            advice = "; check the node by hand" if end.outcome is Outcome.FAILED else ""
            self._tell(attempt, end.outcome, result + advice)

    async def _restart(self, attempt: Attempt, node: Node, component: Component) -> RepairStep:
        ledger = await self.ledger_client.read()
        if all(it.position != attempt.position for it in ledger.attempts) or not self.may_act():
            return Wait("the lease and the ledger")
        if self.ledger_client.switched_off:
            return End(Outcome.STOPPED, self.ledger_client.switched_off)
        if component.identity:
            if await self.platform.restart(node, component):
                self._tell(attempt, f"restart-{component.role}", f"restarted {component.name}")
            return Restarted()

        issued = replace(attempt, issued=True, step_since=self.ledger_client.clock())
        if await self.ledger_client.change(lambda ledger: with_attempt(ledger, attempt, issued)):
            try:
                await self.platform.restart(node, component)
            except PlatformError as error:
                await self.end(issued, End(Outcome.FAILED, str(error)))
            else:
                self._tell(attempt, f"restart-{component.role}", f"restarted {component.name}")
                if component.role is Role.EXPORTER:
                    self.watch.nodes.note_restart(node.name)
        return Wait(f"the {component.role}")

    async def _record(self, attempt: Attempt, **changes: object) -> bool:
        after = replace(attempt, **changes)
        return await self.ledger_client.change(lambda ledger: with_attempt(ledger, attempt, after))

    def _tell(self, attempt: Attempt, action: str, detail: str) -> None:
        self.emit(Event(EventType.ACTED, attempt.node, attempt.code, detail, action=action))


def is_orphan(attempt: Attempt, timeouts: RepairTimeouts, now: float) -> bool:
    """Return whether the process that ran the attempt is gone: it would have ended it by now."""
    return now - attempt.step_since > 2 * timeouts.step_timeout


ORPHANED = End(Outcome.STOPPED, "the process that ran it has stopped")
