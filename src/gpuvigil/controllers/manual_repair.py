"""Runs one repair for `gpuvigil repair`. It ignores the budgets, but not the safety rules."""

import asyncio
from collections.abc import Callable

from gpuvigil.controllers.repair_runner import ORPHANED, RepairRunner, is_orphan
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.ledger import WEEK, Actor, Attempt, Ledger, Outcome
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.remediation.repair import RepairContext, plan_repair
from gpuvigil.core.remediation.repair_steps import Advance, End, Wait

Say = Callable[[str], None]


async def repair_now(runner: RepairRunner, name: str, pause: float, say: Say) -> End:
    """Repair one node, and return how it ended. Raises PlatformError."""
    ledger_client = runner.ledger_client

    def blocker(ledger: Ledger) -> Refusal | None:
        if ledger_client.switched_off:
            return Refusal(SkipReason.SWITCHED_OFF, ledger_client.switched_off)
        return (
            Refusal(SkipReason.BUSY, "another repair is running") if ledger.open_attempts else None
        )

    while True:
        await _wait_for_turn(runner, pause, say)
        runner.watch.ledger_sync.adopt(ledger_client.ledger)
        context = await _decided(runner, name, pause, say)
        if context is None:
            return End(Outcome.STOPPED, "the node is gone")
        past = ledger_client.ledger.attempts_on(name, ledger_client.clock(), WEEK)
        decision = plan_repair(context, past, person=True, force=runner.force)
        if decision is None:
            return _nothing_to_restart(context)
        if not isinstance(decision, Refusal):
            say(f"{decision.finding.code}: {decision.finding.evidence}")
            begun = await runner.begin(context, decision, Actor.PERSON, blocker)
            if isinstance(begun, Attempt):
                say(f"evidence saved; going to {decision}")
                return await _run_to_end(runner, begun, pause, say)
            decision = begun
        if decision.why is not SkipReason.BUSY:
            return End(Outcome.STOPPED, decision.detail)


async def _wait_for_turn(runner: RepairRunner, pause: float, say: Say) -> None:
    while running := (await runner.ledger_client.read()).open_attempts:
        if is_orphan(running[0], runner.timeouts, runner.ledger_client.clock()):
            await runner.end(running[0], ORPHANED)
        else:
            say(f"waiting for the repair of {running[0].node} by {running[0].by} to end")
            await asyncio.sleep(pause)


async def _decided(runner: RepairRunner, name: str, pause: float, say: Say) -> RepairContext | None:
    say(f"checking {name}")
    give_up = runner.ledger_client.clock() + runner.timeouts.step_timeout
    while True:
        context = await runner.watch.collector.check_now(name)
        open_question = context and Code.UNDECIDED in context.diagnosis.problems
        if not open_question or runner.ledger_client.clock() > give_up:
            return context
        await asyncio.sleep(pause)


def _nothing_to_restart(context: RepairContext) -> End:
    diagnosis = context.diagnosis
    if unavailable := diagnosis.node.unavailable:
        return End(Outcome.STOPPED, str(unavailable))
    problems = [finding for finding in diagnosis.findings if finding.kind is not Kind.NOTE]
    if first := min(problems, key=Finding.sort_key, default=None):
        return End(Outcome.STOPPED, f"no restart helps with {first.code}: {first.evidence}")
    return End(Outcome.REPAIRED, "nothing is wrong, so nothing was restarted")


async def _run_to_end(runner: RepairRunner, begun: Attempt, pause: float, say: Say) -> End:
    def current() -> Attempt:
        return next(
            it
            for it in runner.ledger_client.ledger.attempts
            if it.position[:2] == begun.position[:2]
        )

    try:
        while (attempt := current()).outcome is None:
            match await runner.advance(attempt):
                case Wait(awaited):
                    say(f"waiting for {awaited}")
                    await asyncio.sleep(pause)
                case Advance(seen):
                    say(seen)
        return End(attempt.outcome, attempt.result)
    finally:
        # An open attempt would block the watch's repairs until it times out.
        if current().outcome is None:
            await runner.end(current(), End(Outcome.STOPPED, "it was interrupted"))
