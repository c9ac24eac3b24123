"""One ordered cure at a person's word. Budgets do not bind it; the safety rules do."""

import asyncio
from collections.abc import Callable

from gpuvigil.controllers.repair_runner import ORPHANED, Attempts, is_orphan
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.ledger import WEEK, Actor, Attempt, Ledger, Outcome
from gpuvigil.core.model.restart_targets import Refusal, Why
from gpuvigil.core.remediation.repair import Situation, plan
from gpuvigil.core.remediation.repair_steps import End, NextStep, Wait

Say = Callable[[str], None]


async def repair_by_hand(attempts: Attempts, name: str, pause: float, say: Say) -> End:
    """Raises PlatformError."""
    keeper = attempts.keeper

    def veto(ledger: Ledger) -> Refusal | None:
        if keeper.switched_off:
            return Refusal(Why.SWITCHED_OFF, keeper.switched_off)
        return Refusal(Why.BUSY, "another repair is under way") if ledger.open_attempts else None

    while True:
        await _wait_for_turn(attempts, pause, say)
        attempts.sight.adopt(keeper.ledger)
        situation = await _decided(attempts, name, pause, say)
        if situation is None:
            return End(Outcome.STOPPED, "the node is gone")
        past = keeper.ledger.attempts_on(name, keeper.clock(), WEEK)
        decision = plan(situation, past, person=True, force=attempts.force)
        if decision is None:
            return _nothing_to_restart(situation)
        if not isinstance(decision, Refusal):
            say(f"{decision.finding.code}: {decision.finding.evidence}")
            begun = await attempts.begin(situation, decision, Actor.PERSON, veto)
            if isinstance(begun, Attempt):
                say(f"evidence saved; going to {decision}")
                return await _see_through(attempts, begun, pause, say)
            decision = begun
        if decision.why is not Why.BUSY:
            return End(Outcome.STOPPED, decision.detail)


async def _wait_for_turn(attempts: Attempts, pause: float, say: Say) -> None:
    while running := (await attempts.keeper.read()).open_attempts:
        if is_orphan(running[0], attempts.pace, attempts.keeper.clock()):
            await attempts.end(running[0], ORPHANED)
        else:
            say(f"waiting for the repair of {running[0].node} by {running[0].by} to end")
            await asyncio.sleep(pause)


async def _decided(attempts: Attempts, name: str, pause: float, say: Say) -> Situation | None:
    say(f"looking at {name}")
    give_up = attempts.keeper.clock() + attempts.pace.step_timeout
    while True:
        situation = await attempts.sight.look_now(name)
        open_question = situation and Code.UNDECIDED in situation.diagnosis.problems
        if not open_question or attempts.keeper.clock() > give_up:
            return situation
        await asyncio.sleep(pause)


def _nothing_to_restart(situation: Situation) -> End:
    diagnosis = situation.diagnosis
    if absence := diagnosis.node.absence:
        return End(Outcome.STOPPED, str(absence))
    problems = [finding for finding in diagnosis.findings if finding.kind is not Kind.NOTE]
    if first := min(problems, key=Finding.sort_key, default=None):
        return End(Outcome.STOPPED, f"no restart helps with {first.code}: {first.evidence}")
    return End(Outcome.CURED, "nothing is wrong, so nothing was restarted")


async def _see_through(attempts: Attempts, begun: Attempt, pause: float, say: Say) -> End:
    def current() -> Attempt:
        return next(
            it for it in attempts.keeper.ledger.attempts if it.position[:2] == begun.position[:2]
        )

    try:
        while (attempt := current()).outcome is None:
            match await attempts.advance(attempt):
                case Wait(awaited):
                    say(f"waiting for {awaited}")
                    await asyncio.sleep(pause)
                case NextStep(seen):
                    say(seen)
        return End(attempt.outcome, attempt.result)
    finally:
        # Left open, it would hold up the watch until it is found to be an orphan.
        if current().outcome is None:
            await attempts.end(current(), End(Outcome.STOPPED, "it was interrupted"))
