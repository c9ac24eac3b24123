"""Repairs with nobody awake: decides for each failing node, within the budgets."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from gpuvigil.controllers.repair_runner import ORPHANED, Attempts, is_orphan
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Lead
from gpuvigil.core.model.events import Event, Happening
from gpuvigil.core.model.ledger import WEEK, Actor, Attempt, Ledger
from gpuvigil.core.model.restart_targets import Refusal, Why
from gpuvigil.core.remediation.budget import Budget, lined_up, over_budget
from gpuvigil.core.remediation.repair import Plan, Situation, curable_finding, plan

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 5.0
# Where a person is needed to judge, the cure is put forward and not turned down.
_ONLY_PROPOSED = (Why.NO_WITNESS, Why.NOT_OURS)


class Repairer:
    """Without a `lead` it changes nothing on any node, and says what it would have done."""

    def __init__(self, attempts: Attempts, budget: Budget, lead: Lead | None) -> None:
        self.refusals: dict[str, Why] = {}
        """The nodes that are left as they are just now."""
        self.ledger_trouble: str | None = None
        self._attempts = replace(
            attempts,
            may_act=lambda: self.acts,
            is_outage=lambda: attempts.sight.census().is_outage(budget),
        )
        self._sight, self._keeper = attempts.sight, attempts.keeper
        self._budget = budget
        self._lead = lead
        self._said: dict[str, tuple[object, ...]] = {}
        self._queue: list[str] = []

    @property
    def acts(self) -> bool:
        return self._lead is not None and self._lead.held

    async def run(self, interval: float) -> None:
        while True:
            await self.tick()
            await asyncio.sleep(min(interval, _LONGEST_PAUSE))

    async def tick(self) -> None:
        trouble = await self._keep_ledger()
        if trouble != self.ledger_trouble:
            log.warning(
                "%s", f"{trouble}; nothing is repaired" if trouble else "the ledger is back"
            )
        self.ledger_trouble = trouble
        self._sight.note_ledger_trouble(trouble)
        if self._lead and not self._lead.held:
            self.refusals.clear()
            return
        if self.acts and not trouble:
            await asyncio.gather(*map(self._advance, self._keeper.ledger.open_attempts))
            self._sight.adopt(self._keeper.ledger)

        busy = {attempt.node for attempt in self._keeper.ledger.open_attempts if not trouble}
        waiting = self._sight.census().failing - busy
        self._said = {name: said for name, said in self._said.items() if name in waiting}
        self.refusals = {name: why for name, why in self.refusals.items() if name in waiting}
        self._queue = lined_up(self._queue, waiting, self._keeper.ledger)
        # Side by side, since the attempts that are under way stand still meanwhile.
        places = self._budget.at_a_time(self._sight.census().nodes)
        queue = self._queue.copy()
        while queue:
            free = max(1, places - len(self._keeper.ledger.open_attempts))
            await asyncio.gather(*map(self._consider, queue[:free]))
            del queue[:free]

    async def _keep_ledger(self) -> str | None:
        try:
            ledger = await self._keeper.read()
            self._sight.adopt(ledger)
            if self._sight.with_knowledge(ledger):
                await self._keeper.change(self._sight.with_knowledge)
                self._sight.adopt(self._keeper.ledger)
        except PlatformError as error:
            return str(error)
        return None

    async def _advance(self, attempt: Attempt) -> None:
        # A write that failed is made again on the next tick.
        with suppress(PlatformError):
            if attempt.by is Actor.WATCH:
                await self._attempts.advance(attempt)
            elif is_orphan(attempt, self._attempts.pace, self._keeper.clock()):
                await self._attempts.end(attempt, ORPHANED)

    async def _consider(self, name: str) -> None:
        situation = self._sight.situation(name)
        decision = self._decide(situation)
        if isinstance(decision, Plan) and self.acts:
            try:
                situation = await self._sight.look_now(name)
                decision = self._decide(situation)
                if situation and isinstance(decision, Plan):
                    decision = await self._begin(situation, decision)
            except PlatformError as error:
                decision = Refusal(Why.NO_ACCESS, str(error))
        if situation and decision:
            self._announce(situation, decision)

    async def _begin(self, situation: Situation, chosen: Plan) -> Refusal | None:
        name = situation.diagnosis.node.name
        begun = await self._attempts.begin(
            situation, chosen, Actor.WATCH, lambda ledger: self._veto(name, ledger)
        )
        if isinstance(begun, Refusal):
            return begun
        self.refusals.pop(name, None)
        await self._advance(begun)
        return None

    def _decide(self, situation: Situation | None) -> Plan | Refusal | None:
        if situation is None or situation.diagnosis.node.starting:
            return None
        name, ledger = situation.diagnosis.node.name, self._keeper.ledger
        decision = plan(situation, ledger.attempts_on(name, self._keeper.clock(), WEEK))
        return (isinstance(decision, Plan) and self._veto(name, ledger)) or decision

    def _veto(self, name: str, ledger: Ledger) -> Refusal | None:
        if self.ledger_trouble and self._lead:
            return Refusal(Why.LEDGER, self.ledger_trouble)
        if self._keeper.switched_off:
            return Refusal(Why.SWITCHED_OFF, self._keeper.switched_off)
        return over_budget(name, ledger, self._sight.census(), self._budget, self._keeper.clock())

    def _announce(self, situation: Situation, decision: Plan | Refusal) -> None:
        """Once for each decision, however many ticks it stands for."""
        name, finding = situation.diagnosis.node.name, curable_finding(situation.diagnosis)
        if finding is None or (isinstance(decision, Plan) and self._lead):
            return
        if isinstance(decision, Plan):
            self.refusals.pop(name, None)
            event = Event(Happening.PROPOSED, name, finding.code, f"--repair would {decision}")
        else:
            self.refusals[name] = decision.why
            kind = Happening.PROPOSED if decision.why in _ONLY_PROPOSED else Happening.REFUSED
            event = Event(kind, name, finding.code, decision.detail, reason=decision.why)
        if self._said.get(name) != (gist := (event.event, event.reason or event.detail)):
            self._said[name] = gist
            self._attempts.emit(event)
