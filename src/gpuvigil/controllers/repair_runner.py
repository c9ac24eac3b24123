"""Begins one repair attempt, and takes it a move further at a time.

Each step stands in the ledger before it is carried out, and names its unit by identity. So after a
crash, or under a new leader, the same step is either asked for again in vain or done for the first
time. A unit without identity is marked as restarted first: it may be skipped, but never repeated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuvigil.controllers.views import Sight
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.events import Emit, Event, Happening
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Actor, Attempt, Ledger, Outcome, with_attempt
from gpuvigil.core.model.restart_targets import Refusal, Role, Unit
from gpuvigil.core.remediation.repair import Plan, Situation
from gpuvigil.core.remediation.repair_steps import (
    End,
    Move,
    NextStep,
    Pace,
    Restart,
    Restarted,
    Wait,
    next_move,
    overdue,
)
from gpuvigil.core.text import clipped
from gpuvigil.storage.ledger_client import Keeper
from gpuvigil.storage.ledger_json import pack_evidence

_LONGEST_NOTE = 400


@dataclass
class Attempts:
    sight: Sight
    platform: Restarter
    keeper: Keeper
    emit: Emit
    pace: Pace
    may_act: Callable[[], bool] = lambda: True
    is_outage: Callable[[], bool] = lambda: False
    force: bool = False
    _taken_up: dict[tuple[str, float], float] = field(default_factory=dict)

    async def begin(
        self, situation: Situation, plan: Plan, by: Actor, veto: Callable[[Ledger], Refusal | None]
    ) -> Attempt | Refusal:
        """Save the evidence and the plan, unless the very ledger that is written to forbids it."""
        diagnosis = situation.diagnosis
        findings = "\n".join(f"{it.code}: {it.evidence}" for it in diagnosis.findings)
        texts = {"findings": findings, **await self.platform.evidence(diagnosis.node)}
        now = self.keeper.clock()
        attempt = Attempt(
            diagnosis.node.name,
            by,
            plan.finding.code,
            clipped(plan.finding.evidence, _LONGEST_NOTE),
            started=now,
            steps=plan.steps,
            step_since=now,
            engine_answers=situation.engine_gpus is not None,
            in_outage=self.is_outage() or by is Actor.PERSON,
            evidence=pack_evidence(texts),
        )
        refusal = None

        def add(ledger: Ledger) -> Ledger | None:
            nonlocal attempt, refusal
            attempt = replace(attempt, release=ledger.released.get(attempt.node, 0))
            refusal = veto(ledger)
            return None if refusal else replace(ledger, attempts=(*ledger.attempts, attempt))

        await self.keeper.change(add)
        return refusal or attempt

    async def advance(self, attempt: Attempt) -> Move:
        """Look again, then make one move. Raises PlatformError if the ledger cannot be written."""
        now = self.keeper.clock()
        # The time for which nobody looked after an attempt does not count against its deadline.
        taken_up = self._taken_up.setdefault((attempt.node, attempt.started), now)
        waited = now - max(attempt.step_since, taken_up)
        try:
            situation = await self.sight.look_now(attempt.node)
            if situation is None:
                move: Move = End(Outcome.STOPPED, "the node is gone")
            else:
                move = next_move(attempt, situation, waited, self.pace, self.force)
            if situation and isinstance(move, Restart):
                move = await self._restart(attempt, situation.diagnosis.node, move.unit)
        except PlatformError as error:
            move = overdue(Wait(f"this to pass: {error}"), waited, self.pace)

        match move:
            case Restarted():
                await self._record(attempt, issued=True, step_since=self.keeper.clock())
            case NextStep():
                await self._record(attempt, step=attempt.step + 1, issued=False, step_since=now)
            case End():
                await self.end(attempt, move)
        return move

    async def end(self, attempt: Attempt, end: End) -> None:
        self._taken_up.pop((attempt.node, attempt.started), None)
        result = clipped(end.result, _LONGEST_NOTE)
        in_outage = attempt.in_outage or (end.outcome is Outcome.FAILED and self.is_outage())
        ended = self.keeper.clock()
        if await self._record(
            attempt, outcome=end.outcome, result=result, ended=ended, in_outage=in_outage
        ):
            plea = "; a person should look" if end.outcome is Outcome.FAILED else ""
            self._tell(attempt, end.outcome, result + plea)

    async def _restart(self, attempt: Attempt, node: Node, unit: Unit) -> Move:
        ledger = await self.keeper.read()
        if all(it.position != attempt.position for it in ledger.attempts) or not self.may_act():
            return Wait("our turn")
        if self.keeper.switched_off:
            return End(Outcome.STOPPED, self.keeper.switched_off)
        if unit.identity:
            if await self.platform.restart(node, unit):
                self._tell(attempt, f"restart-{unit.role}", f"restarted {unit.name}")
            return Restarted()

        issued = replace(attempt, issued=True, step_since=self.keeper.clock())
        if await self.keeper.change(lambda ledger: with_attempt(ledger, attempt, issued)):
            try:
                await self.platform.restart(node, unit)
            except PlatformError as error:
                await self.end(issued, End(Outcome.FAILED, str(error)))
            else:
                self._tell(attempt, f"restart-{unit.role}", f"restarted {unit.name}")
                if unit.role is Role.EXPORTER:
                    self.sight.restarted(node.name)
        return Wait(f"the {unit.role}")

    async def _record(self, attempt: Attempt, **changes: object) -> bool:
        after = replace(attempt, **changes)
        return await self.keeper.change(lambda ledger: with_attempt(ledger, attempt, after))

    def _tell(self, attempt: Attempt, action: str, detail: str) -> None:
        self.emit(Event(Happening.ACTED, attempt.node, attempt.code, detail, action=action))


def is_orphan(attempt: Attempt, pace: Pace, now: float) -> bool:
    """Whoever ran it would have ended it by now."""
    return now - attempt.step_since > 2 * pace.step_timeout


ORPHANED = End(Outcome.STOPPED, "the process that ran it went away")
