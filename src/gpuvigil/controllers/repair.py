"""Runs `watch --repair`: decides for each failing node whether to repair it, within the budgets."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuvigil.controllers.repair_runner import ORPHANED, RepairRunner, is_orphan
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import LeaderElection
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.ledger import WEEK, Actor, Attempt, Ledger
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.remediation.budget import Budget, over_budget, queued
from gpuvigil.core.remediation.repair import (
    RepairContext,
    RepairPlan,
    plan_repair,
    repairable_finding,
)

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 5.0
# For these reasons a person must decide, so the event is `proposed` and not `refused`.
_ONLY_PROPOSED = (SkipReason.UNCONFIRMED, SkipReason.NOT_OURS)


class RepairController:
    """Without a `leader` it changes nothing, and logs what it would do."""

    def __init__(self, runner: RepairRunner, budget: Budget, leader: LeaderElection | None) -> None:
        self.refusals: dict[str, Refusal] = {}
        """The failing nodes that are not repaired now, and why."""
        self.ledger_trouble: str | None = None
        self._runner = replace(
            runner,
            may_act=lambda: self.acts,
            is_outage=lambda: runner.watch.nodes.counts().is_outage(budget),
        )
        self._watch, self._ledger_client = runner.watch, runner.ledger_client
        self._budget = budget
        self._leader = leader
        self._said: dict[str, tuple[object, ...]] = {}
        self._queue: list[str] = []

    @property
    def acts(self) -> bool:
        return self._leader is not None and self._leader.held

    async def run(self, interval: float) -> None:
        while True:
            await self.tick()
            await asyncio.sleep(min(interval, _LONGEST_PAUSE))

    async def tick(self) -> None:
        trouble = await self._keep_ledger()
        if trouble != self.ledger_trouble:
            log.warning(
                "%s", f"{trouble}; nothing is repaired" if trouble else "the ledger works again"
            )
        self.ledger_trouble = trouble
        self._watch.ledger_sync.note_trouble(trouble)
        if self._leader and not self._leader.held:
            self.refusals.clear()
            return
        if self.acts and not trouble:
            await asyncio.gather(*map(self._advance, self._ledger_client.ledger.open_attempts))
            self._watch.ledger_sync.adopt(self._ledger_client.ledger)

        busy = {attempt.node for attempt in self._ledger_client.ledger.open_attempts if not trouble}
        waiting = self._watch.nodes.counts().failing - busy
        self._said = {name: said for name, said in self._said.items() if name in waiting}
        self.refusals = {name: it for name, it in self.refusals.items() if name in waiting}
        self._queue = queued(self._queue, waiting, self._ledger_client.ledger)
        # Start several at once, because running attempts do not advance in the meantime.
        places = self._budget.at_a_time(self._watch.nodes.counts().nodes)
        queue = self._queue.copy()
        while queue:
            free = max(1, places - len(self._ledger_client.ledger.open_attempts))
            await asyncio.gather(*map(self._consider, queue[:free]))
            del queue[:free]

    async def _keep_ledger(self) -> str | None:
        try:
            ledger = await self._ledger_client.read()
            self._watch.ledger_sync.adopt(ledger)
            await self._ledger_client.restore_counts()
            names = await self._watch.ledger_sync.nodes_with_news(ledger)
            update = partial(self._watch.ledger_sync.updated, names)
            if update(self._ledger_client.ledger):
                await self._ledger_client.change(update)
                self._watch.ledger_sync.adopt(self._ledger_client.ledger)
        except PlatformError as error:
            return str(error)
        return None

    async def _advance(self, attempt: Attempt) -> None:
        # A write that failed is made again on the next tick.
        with suppress(PlatformError):
            if attempt.by is Actor.WATCH:
                await self._runner.advance(attempt)
            elif is_orphan(attempt, self._runner.timeouts, self._ledger_client.clock()):
                await self._runner.end(attempt, ORPHANED)

    async def _consider(self, name: str) -> None:
        context = self._watch.nodes.context(name)
        decision = self._decide(context)
        if isinstance(decision, RepairPlan) and self.acts:
            try:
                context = await self._watch.collector.check_now(name)
                decision = self._decide(context)
                if context and isinstance(decision, RepairPlan):
                    decision = await self._begin(context, decision)
            except PlatformError as error:
                decision = Refusal(SkipReason.NO_ACCESS, str(error))
        if context and decision:
            self._announce(context, decision)

    async def _begin(self, context: RepairContext, chosen: RepairPlan) -> Refusal | None:
        name = context.diagnosis.node.name
        begun = await self._runner.begin(
            context, chosen, Actor.WATCH, lambda ledger: self._blocker(name, ledger)
        )
        if isinstance(begun, Refusal):
            return begun
        self.refusals.pop(name, None)
        await self._advance(begun)
        return None

    def _decide(self, context: RepairContext | None) -> RepairPlan | Refusal | None:
        if context is None or context.diagnosis.node.starting:
            return None
        name, ledger = context.diagnosis.node.name, self._ledger_client.ledger
        decision = plan_repair(context, ledger.attempts_on(name, self._ledger_client.clock(), WEEK))
        return (isinstance(decision, RepairPlan) and self._blocker(name, ledger)) or decision

    def _blocker(self, name: str, ledger: Ledger) -> Refusal | None:
        if self.ledger_trouble and self._leader:
            return Refusal(SkipReason.LEDGER, self.ledger_trouble)
        if self._ledger_client.switched_off:
            return Refusal(SkipReason.SWITCHED_OFF, self._ledger_client.switched_off)
        return over_budget(
            name, ledger, self._watch.nodes.counts(), self._budget, self._ledger_client.clock()
        )

    def _announce(self, context: RepairContext, decision: RepairPlan | Refusal) -> None:
        """Emit an event when the decision for a node changes."""
        name, finding = context.diagnosis.node.name, repairable_finding(context.diagnosis)
        if finding is None or (isinstance(decision, RepairPlan) and self._leader):
            return
        if isinstance(decision, RepairPlan):
            self.refusals.pop(name, None)
            event = Event(EventType.PROPOSED, name, finding.code, f"--repair would {decision}")
        else:
            self.refusals[name] = decision
            kind = EventType.PROPOSED if decision.why in _ONLY_PROPOSED else EventType.REFUSED
            event = Event(kind, name, finding.code, decision.detail, reason=decision.why)
        if self._said.get(name) != (gist := (event.event, event.reason or event.detail)):
            self._said[name] = gist
            self._runner.emit(event)
