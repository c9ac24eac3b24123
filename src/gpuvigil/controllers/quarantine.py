"""Keeps work off broken GPUs: records each fault in the ledger, then makes the marks match it."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from gpuvigil.controllers.restore import restored_survey
from gpuvigil.controllers.views import FaultSight
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.fault_findings import described, release_command
from gpuvigil.core.health.fault_tracking import Cases
from gpuvigil.core.interfaces import Lead, Marker
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.events import Emit, Event, Happening
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.ledger import Ledger, Quarantine
from gpuvigil.core.model.restart_targets import Refusal, Why
from gpuvigil.core.remediation.quarantine import Change, Survey, Terms, rule, to_mark, with_strays
from gpuvigil.storage.ledger_client import Keeper

_LONGEST_PAUSE = 5.0
_NODES_AT_A_TIME = 8


class Quarantiner:
    """Without a marker and a lead it changes nothing, and says what it would have done."""

    def __init__(
        self,
        sight: FaultSight,
        keeper: Keeper,
        emit: Emit,
        terms: Terms,
        acting: tuple[Marker, Lead] | None,
    ) -> None:
        self.refusals: dict[str, Why] = {}
        """The faulty nodes whose marks are not as they should be."""
        self._sight, self._faults = sight, sight.dockets
        self._keeper = keeper
        self._emit = emit
        self._terms = terms
        self._acting = acting
        self._slots = asyncio.Semaphore(_NODES_AT_A_TIME)
        self._would_hold: dict[str, Quarantine] = {}
        self._placed: dict[str, set[str]] = {}
        self._proofs: dict[str, str] = {}

    async def run(self, interval: float) -> None:
        while True:
            self._faults.news.clear()
            await self.tick()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(interval, _LONGEST_PAUSE)):
                    await self._faults.news.wait()

    async def tick(self) -> None:
        if not self._acting:
            refusals = self._rehearse()
        elif not self._acting[1].held:
            refusals = {}
        else:
            try:
                refusals = await self._act(self._acting[0])
            except PlatformError as error:
                refusals = self._refuse_all(Refusal(Why.NO_ACCESS, str(error)))
        news = {name: it for name, it in refusals.items() if self.refusals.get(name) != it.why}
        cases = self._faults.cases() if news else {}
        for name, refusal in news.items():
            detail = f"its marks are not changed: {refusal.detail}"
            code = next((case.fault.code for case in cases.get(name, {}).values()), Code.XID)
            self._emit(Event(Happening.REFUSED, name, code, detail, reason=refusal.why))
        self.refusals = {name: refusal.why for name, refusal in refusals.items()}

    async def _act(self, marker: Marker) -> Mapping[str, Refusal]:
        survey, ledger = await restored_survey(marker, self._keeper), self._keeper.ledger
        if not (self._faults.cases() or survey.marked or ledger.quarantines):
            return {}
        try:
            refusals = await self._record(survey)
        except PlatformError as error:
            return self._refuse_all(Refusal(Why.LEDGER, str(error)))
        if self._keeper.switched_off:
            return self._refuse_all(Refusal(Why.SWITCHED_OFF, self._keeper.switched_off))

        quarantines = self._keeper.ledger.quarantines
        newest_first = sorted(quarantines, key=lambda name: -quarantines[name].since)
        names = [
            it
            for it in dict.fromkeys((*newest_first, *survey.marked))
            if it not in survey.vetoes or (it in survey.in_the_way and it in quarantines)
        ]
        self._placed = {name: it for name, it in self._placed.items() if name in quarantines}
        cases = self._faults.cases(survey.machines)
        troubles = await asyncio.gather(
            *(self._settle(marker, name, cases.get(name, {}), survey) for name in names)
        )
        return {**refusals, **{name: it for name, it in zip(names, troubles, strict=True) if it}}

    async def _record(self, survey: Survey) -> Mapping[str, Refusal]:
        refusals: Mapping[str, Refusal] = {}

        def edit(stored: Ledger) -> Ledger | None:
            nonlocal refusals
            now = self._keeper.clock()
            self._sight.adopt(ledger := with_strays(stored, survey, now))
            cases, nodes = self._faults.cases(survey.machines), self._sight.census().nodes
            ruling = rule(ledger, cases, survey, nodes, self._terms, now)
            refusals = ruling.refusals
            self._note_proofs(cases)
            return None if ruling.ledger == stored or self._keeper.switched_off else ruling.ledger

        await self._keeper.change(edit)
        self._sight.adopt(self._keeper.ledger)
        return refusals

    async def _settle(
        self, marker: Marker, name: str, cases: Cases, survey: Survey
    ) -> Refusal | None:
        async with self._slots:
            faults = to_mark(name, self._keeper.ledger, cases, survey)
            try:
                async for change in marker.settle(name, faults):
                    self._announce(name, change, faults, survey)
            except PlatformError as error:
                return Refusal(Why.NO_ACCESS, str(error))
        if not faults:
            self._proofs.pop(name, None)
        return None

    def _announce(
        self, name: str, change: Change, faults: tuple[Fault, ...], survey: Survey
    ) -> None:
        placed, fault = self._placed.setdefault(name, set()), change.fault
        if change.is_lift:
            placed.discard(change.mark)
            gone = name not in survey.machines
            why = (
                "the node is gone" if gone else self._proofs.get(name, "it is no longer called for")
            )
        elif change.mark in placed and fault:
            waiver = release_command(name, fault)
            why = f"someone removed it while the fault stands; `{waiver}` waives it"
        else:
            placed.add(change.mark)
            why = described(fault) if fault else "it has a fault"
        code = fault.code if fault else Code.XID
        self._emit(Event(Happening.ACTED, name, code, f"{change.detail}: {why}", change.action))

    def _note_proofs(self, cases: Mapping[str, Cases]) -> None:
        for name, its_cases in cases.items():
            for case in its_cases.values():
                if case.is_over(self._terms.hold):
                    self._proofs[name] = f"{case.fault.proof}, and it has been well since"

    def _rehearse(self) -> Mapping[str, Refusal]:
        cases, before = self._faults.cases(), self._would_hold
        if not cases:
            self._would_hold = {}
            return {}
        standing = {name: it for name, it in before.items() if name in cases}
        ledger = replace(self._keeper.ledger, quarantines=standing)
        nodes, now = self._sight.census().nodes, self._keeper.clock()
        ruling = rule(ledger, cases, self._faults.survey(), nodes, self._terms, now)
        self._would_hold = ruling.ledger.quarantines
        for name, held in self._would_hold.items():
            for fault in held.faults:
                if name not in before or not before[name].holds(fault.place):
                    detail = f"--quarantine would keep work off {described(fault)}"
                    self._emit(Event(Happening.PROPOSED, name, fault.code, detail))
        return ruling.refusals

    def _refuse_all(self, refusal: Refusal) -> Mapping[str, Refusal]:
        return dict.fromkeys(self._faults.cases(), refusal)
