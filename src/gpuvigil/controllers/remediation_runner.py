"""Carries out one remediation: stores each step, looks at the node again, and then takes it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Remediator
from gpuvigil.core.model.events import Emit
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.remediation import Remediation, Step, Wait
from gpuvigil.core.remediation.admission import superseded
from gpuvigil.core.remediation.machine import (
    Machine,
    Progress,
    RemediationConfig,
    State,
    blocker_of,
    running,
    with_step,
)
from gpuvigil.core.remediation.observation import NO_AGENT, NodeObservation, observe
from gpuvigil.core.remediation.remediation_events import remediation_events
from gpuvigil.fleet.watch import Watch
from gpuvigil.storage.ledger_client import LedgerClient

log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 3.0


class RemediationLedger:
    """Observes the quarantined nodes, and changes their remediations with an event for each."""

    def __init__(
        self,
        watch: Watch,
        client: LedgerClient,
        emit: Emit,
        config: RemediationConfig,
        own_boot: str,
    ) -> None:
        """`own_boot` is this host's boot ID, if nothing would start this process again."""
        self.watch, self.client, self.emit, self.config = watch, client, emit, config
        self.own_boot = own_boot

    def machine(self) -> Machine:
        return Machine(self.config, self.client.clock())

    def observe(self, node: str) -> NodeObservation:
        nodes = self.watch.nodes
        state = nodes.states.get(node)
        if not state:
            return NodeObservation(blocker=NO_AGENT)
        return observe(state, nodes.policy.xids, self.own_boot)

    async def change(self, edit: Callable[[Ledger], Ledger | None]) -> bool:
        """Return whether it stored a change. Raises PlatformError."""
        before = after = self.client.ledger

        def edited(stored: Ledger) -> Ledger | None:
            nonlocal before, after
            self.watch.ledger_sync.adopt(before := stored)
            after = (None if self.client.switched_off else edit(stored)) or stored
            return None if after == stored else after

        if not await self.client.change(edited):
            return False
        nodes = self.watch.nodes
        self.watch.ledger_sync.adopt(self.client.ledger)
        # The quarantine controller cordons the node, and later removes its marks.
        nodes.faults.news.set()
        flags = nodes.remedy_context.flags
        for event in remediation_events(before.remediations, after.remediations, flags):
            self.emit(event)
        return True


class RemediationRunner:
    def __init__(
        self, ledger: RemediationLedger, remediator: Remediator, may_act: Callable[[], bool]
    ) -> None:
        self._ledger, self._remediator, self._may_act = ledger, remediator, may_act

    async def run(self, own: Remediation) -> None:
        """Return when it has ended, or when another process has it."""
        client, trouble = self._ledger.client, ""
        while self._may_act():
            pause = _LONGEST_PAUSE
            try:
                self._ledger.watch.ledger_sync.adopt(ledger := await client.read())
                it = next((it for it in ledger.remediations if it.id == own.id), None)
                if not (it and it.is_running and it.by_person == own.by_person):
                    return
                if not client.switched_off and await self._poll(it):
                    continue
                pause = min(max((client.clock() - it.since) / 10, _SHORTEST_PAUSE), pause)
            except PlatformError as error:
                if trouble != (trouble := str(error)):
                    log.warning("the remediation of %s waits: %s", own.node, error)
            await asyncio.sleep(pause)

    async def _poll(self, it: Remediation) -> bool:
        """Return whether it is at another step now."""
        ledger = self._ledger
        seen = await self._look(it)
        if (current := ledger.client.ledger.current_remediations().get(it.node)) != it:
            if current and current.id == it.id:
                return False
            after = superseded(it, ledger.client.ledger, ledger.machine())
        else:
            after = ledger.machine().advance(it, seen)
        if after.step is it.step and after.since == it.since and not blocker_of(it, seen):
            it, progress = await self._take_step(it)
            after = ledger.machine().advance(it, seen, progress)
        if not after.is_running and it.issued:
            with suppress(PlatformError):
                await self._remediator.cancel(it)
        return after != it and await self._store(it, after) and after.step is not it.step

    async def _look(self, it: Remediation) -> NodeObservation:
        try:
            obstacle = await self._remediator.obstacle(it.node)
            # A drain can take a day, and the next step looks again before it acts.
            if it.step is not Step.DRAINING:
                await self._ledger.watch.collector.refresh(it.node)
        except PlatformError as error:
            obstacle = Wait("no-access", str(error))
        if obstacle and obstacle.what == "mark":
            # The quarantine controller puts it back.
            self._ledger.watch.nodes.faults.news.set()
        seen = self._ledger.observe(it.node)
        return replace(seen, blocker=obstacle or seen.blocker)

    async def _take_step(self, it: Remediation) -> tuple[Remediation, Progress | None]:
        remediator, is_first = self._remediator, not it.issued
        try:
            if is_first and self._may_act():
                evicts_jobs = self._ledger.watch.nodes.policy.remediation.evicts_jobs
                progress = await remediator.drain(it, evicts_jobs)
                if it.step is Step.DRAINING or progress.state is not State.SUCCEEDED:
                    return it, progress
                if not await self._store(it, issued := replace(it, issued=True)):
                    return it, None
                it = issued
            if not (it.issued and self._may_act()):
                return it, None
            if it.step is Step.TESTING:
                return it, await remediator.test(it)
            take = remediator.reset if it.step is Step.RESETTING else remediator.reboot
            return it, await take(it, is_first)
        except PlatformError as error:
            return it, running("no-access", str(error))

    async def _store(self, before: Remediation, after: Remediation) -> bool:
        def edit(ledger: Ledger) -> Ledger | None:
            # A `release` must not come between the last look and a reset or a reboot.
            is_held = (
                not after.is_running or ledger.current_remediations().get(before.node) == before
            )
            return with_step(ledger, before, after) if is_held and self._may_act() else None

        return await self._ledger.change(edit)
