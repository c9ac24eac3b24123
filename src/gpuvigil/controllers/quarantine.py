"""Keeps work off broken GPUs: records each fault in the ledger, then adds or removes marks."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from gpuvigil.controllers.restore import restored_isolation
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.fault_names import described, release_command
from gpuvigil.core.health.fault_tracking import TrackedFaults
from gpuvigil.core.interfaces import Isolator, LeaderElection
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.events import Emit, Event, EventType
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.ledger import Ledger, Quarantine
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.remediation.quarantine import (
    IsolationState,
    MarkChange,
    QuarantineConfig,
    QuarantineRules,
    plan_quarantine,
    to_mark,
    with_orphan_marks,
)
from gpuvigil.fleet.watch import Watch
from gpuvigil.storage.ledger_client import LedgerClient

_LONGEST_PAUSE = 5.0
_WORKERS, _NODES_IN_A_TURN = 8, 16


class QuarantineController:
    """Without `acting` it changes nothing, and logs what it would do."""

    def __init__(
        self,
        watch: Watch,
        ledger_client: LedgerClient,
        emit: Emit,
        config: QuarantineConfig,
        acting: tuple[Isolator, LeaderElection] | None,
    ) -> None:
        self.refusals: dict[str, Refusal] = {}
        """The faulty nodes whose marks could not be updated, and why."""
        self._watch, self._faults = watch, watch.nodes.faults
        self._ledger_client = ledger_client
        self._emit = emit
        self._config = config
        self._acting = acting
        self._would_hold: dict[str, Quarantine] = {}
        self._placed: dict[str, set[str]] = {}
        self._recoveries: dict[str, str] = {}
        self._emptied: set[str] = set()
        """The nodes whose remediation has begun."""
        self._kept_out: set[str] = set()

    async def run(self, interval: float) -> None:
        while True:
            self._faults.news.clear()
            await self.tick()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(interval, _LONGEST_PAUSE)):
                    await self._faults.news.wait()

    async def tick(self) -> None:
        if not self._acting:
            refusals = self._dry_run()
        elif not self._acting[1].held:
            refusals = {}
        else:
            try:
                refusals = await self._act(self._acting[0])
            except PlatformError as error:
                refusals = self._refuse_all(Refusal(SkipReason.NO_ACCESS, str(error)))
        known = {name: it.why for name, it in self.refusals.items()}
        news = {name: it for name, it in refusals.items() if known.get(name) != it.why}
        tracked_faults = self._faults.tracked_faults() if news else {}
        for name, refusal in news.items():
            detail = f"its quarantine is not changed: {refusal.detail}"
            code = next(
                (tracked.fault.code for tracked in tracked_faults.get(name, {}).values()), Code.XID
            )
            self._emit(Event(EventType.REFUSED, name, code, detail, reason=refusal.why))
        self.refusals = dict(refusals)

    async def _act(self, isolator: Isolator) -> Mapping[str, Refusal]:
        isolation, ledger = (
            await restored_isolation(isolator, self._ledger_client),
            self._ledger_client.ledger,
        )
        if (nodes := self._watch.nodes).is_narrowed:
            isolation = isolation.only(nodes.states)
        if not (self._faults.tracked_faults() or isolation.marked or ledger.quarantines):
            return {}
        try:
            refusals = await self._record(isolation)
        except PlatformError as error:
            return self._refuse_all(Refusal(SkipReason.LEDGER, str(error)))
        if self._ledger_client.switched_off:
            return self._refuse_all(
                Refusal(SkipReason.SWITCHED_OFF, self._ledger_client.switched_off)
            )

        quarantines = self._ledger_client.ledger.quarantines
        newest_first = sorted(quarantines, key=lambda name: -quarantines[name].since)
        names = [
            it
            for it in dict.fromkeys((*newest_first, *isolation.marked))
            if it not in isolation.others
            if it not in isolation.blockers or (it in isolation.in_the_way and it in quarantines)
        ]
        self._placed = {name: it for name, it in self._placed.items() if name in quarantines}
        tracked_faults = self._faults.tracked_faults(isolation.machines)
        remediations = self._ledger_client.ledger.current_remediations().items()
        self._emptied = {name for name, it in remediations if it.began}
        self._kept_out = {name for name, it in remediations if it.keeps_out}
        queue, troubles = iter(names), dict(refusals)

        async def work() -> None:
            for done, name in enumerate(queue, 1):
                faults = tracked_faults.get(name, {})
                if trouble := await self._reconcile(isolator, name, faults, isolation):
                    troubles[name] = trouble
                # Most nodes need no request, and thousands of them must not stall the loop.
                if done % _NODES_IN_A_TURN == 0:
                    await asyncio.sleep(0)

        await asyncio.gather(*(work() for _ in range(_WORKERS)))
        return troubles

    async def _record(self, isolation: IsolationState) -> Mapping[str, Refusal]:
        refusals: Mapping[str, Refusal] = {}

        def edit(stored: Ledger) -> Ledger | None:
            nonlocal refusals
            now = self._ledger_client.clock()
            self._watch.ledger_sync.adopt(ledger := with_orphan_marks(stored, isolation, now))
            tracked_faults = self._faults.tracked_faults(isolation.machines)
            plan = plan_quarantine(ledger, tracked_faults, isolation, self._rules(), now)
            refusals = plan.refusals
            self._note_recoveries(tracked_faults)
            return (
                None if plan.ledger == stored or self._ledger_client.switched_off else plan.ledger
            )

        await self._ledger_client.change(edit)
        self._watch.ledger_sync.adopt(self._ledger_client.ledger)
        return refusals

    async def _reconcile(
        self,
        isolator: Isolator,
        name: str,
        tracked_faults: TrackedFaults,
        isolation: IsolationState,
    ) -> Refusal | None:
        ledger = self._ledger_client.ledger
        faults = to_mark(name, ledger, tracked_faults, isolation, name in self._kept_out)
        try:
            async for change in isolator.reconcile(name, faults, name in self._emptied):
                self._announce(name, change, faults, isolation)
        except PlatformError as error:
            return Refusal(SkipReason.NO_ACCESS, str(error))
        if not faults:
            self._recoveries.pop(name, None)
        return None

    def _announce(
        self, name: str, change: MarkChange, faults: tuple[Fault, ...], isolation: IsolationState
    ) -> None:
        placed, fault = self._placed.setdefault(name, set()), change.fault
        if change.is_removal:
            placed.discard(change.mark)
            gone = name not in isolation.machines
            why = (
                "the node is gone" if gone else self._recoveries.get(name, "it is no longer needed")
            )
        elif change.mark in placed and fault:
            command = release_command(name, fault, self._watch.nodes.remedy_context.flags)
            why = (
                "it was removed while the fault is still active, so it was restored. To remove "
                f"it for good, run `{command}`"
            )
        else:
            placed.add(change.mark)
            why = described(fault) if fault else "it has a fault"
        code = fault.code if fault else Code.XID
        self._emit(Event(EventType.ACTED, name, code, f"{change.detail}: {why}", change.action))

    def _note_recoveries(self, tracked_faults: Mapping[str, TrackedFaults]) -> None:
        for name, of_node in tracked_faults.items():
            for tracked in of_node.values():
                if tracked.hold_has_passed(self._config.hold):
                    self._recoveries[name] = (
                        f"{tracked.fault.recovery_evidence}, and the GPU has been healthy since"
                    )

    def _dry_run(self) -> Mapping[str, Refusal]:
        tracked_faults, before = self._faults.tracked_faults(), self._would_hold
        if not tracked_faults:
            self._would_hold = {}
            return {}
        standing = {name: it for name, it in before.items() if name in tracked_faults}
        ledger = replace(self._ledger_client.ledger, quarantines=standing)
        isolation, now = self._faults.isolation_state(), self._ledger_client.clock()
        plan = plan_quarantine(ledger, tracked_faults, isolation, self._rules(), now)
        self._would_hold = plan.ledger.quarantines
        for name, held in self._would_hold.items():
            for fault in held.faults:
                if name not in before or not before[name].holds(fault.device_key):
                    detail = f"--quarantine would keep work off {described(fault)}"
                    self._emit(Event(EventType.PROPOSED, name, fault.code, detail))
        return plan.refusals

    def _rules(self) -> QuarantineRules:
        nodes = self._watch.nodes
        budget, not_failed = nodes.quarantine_budget(), nodes.checks.rules.not_failed
        return QuarantineRules(self._config.hold, budget, nodes.policy.xids, not_failed)

    def _refuse_all(self, refusal: Refusal) -> Mapping[str, Refusal]:
        return dict.fromkeys(self._faults.tracked_faults(), refusal)
