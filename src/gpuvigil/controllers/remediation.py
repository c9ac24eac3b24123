"""Begins the remediations that the limits allow, and keeps each one running."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

from gpuvigil.controllers.remediation_runner import RemediationLedger, RemediationRunner
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import LeaderElection, Remediator
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.remediation import Step, Wait
from gpuvigil.core.remediation.admission import (
    Admission,
    Fleet,
    admit,
    remediation_shares,
    with_ended,
)
from gpuvigil.core.remediation.machine import plan_of

log = logging.getLogger(__name__)

_PAUSE = 0.5
_NODES_PER_SECOND = 2000


class RemediationController:
    """Without a remediator, it begins nothing, and logs what it would do."""

    def __init__(
        self,
        ledger: RemediationLedger,
        leader: LeaderElection,
        remediator: Remediator | None,
        hold: float,
    ) -> None:
        self._ledger, self._leader, self._remediator, self._hold = ledger, leader, remediator, hold
        self._nodes, self._client = ledger.watch.nodes, ledger.client
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._obstacles: dict[str, tuple[Wait, float]] = {}
        self._proposed: dict[str, float] = {}

    async def run(self, interval: float) -> None:
        trouble = ""
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    if self._leader.held and not self._client.switched_off:
                        await self._admit(interval)
                        self._start_tasks(tasks)
                except PlatformError as error:
                    if trouble != (trouble := str(error)):
                        log.warning("no remediation begins: %s", error)
                await asyncio.sleep(max(_PAUSE, len(self._nodes.states) / _NODES_PER_SECOND))

    async def _admit(self, interval: float) -> None:
        now, ledger = self._client.clock(), self._client.ledger
        if not (ledger.quarantines or any(it.step is not Step.DONE for it in ledger.remediations)):
            return
        self._obstacles = {name: it for name, it in self._obstacles.items() if it[1] > now}
        obstacles: dict[str, Wait | None] = {name: it[0] for name, it in self._obstacles.items()}
        while self._remediator and (to_ask := self._plan(ledger, obstacles).to_ask):
            for node in to_ask:
                obstacle = obstacles[node] = await _obstacle(self._remediator, node)
                self._obstacles |= {node: (obstacle, now + interval)} if obstacle else {}

        def edit(stored: Ledger) -> Ledger | None:
            plan = self._plan(stored, obstacles)
            return plan.ledger if self._leader.held and not plan.to_ask else None

        if self._plan(ledger, obstacles).ledger != ledger:
            await self._ledger.change(edit)
        if not self._remediator:
            self._propose(ledger)

    def _plan(self, ledger: Ledger, obstacles: Mapping[str, Wait | None]) -> Admission:
        nodes, machine = self._nodes, self._ledger.machine()
        ledger = with_ended(ledger, machine, is_on=self._remediator is not None)
        if not self._remediator:
            return Admission(ledger, ())
        seen = {
            name: self._ledger.observe(name) for name in ledger.quarantines.keys() & nodes.states
        }
        failed_at = {
            name: min(it.fault.time for it in tracked.values())
            for name, tracked in nodes.faults.tracked_faults().items()
            if tracked
        }
        shares = remediation_shares(nodes.policy, nodes.included)
        fleet = Fleet(nodes.policy, shares, seen, failed_at, obstacles, nodes.states)
        return admit(ledger, fleet, machine)

    def _start_tasks(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = {key: it for key, it in self._tasks.items() if not it.done()}
        if not self._remediator:
            return
        runner = RemediationRunner(self._ledger, self._remediator, lambda: self._leader.held)
        states = self._nodes.states
        for it in self._client.ledger.remediations:
            if it.id in self._tasks:
                continue
            if it.is_running and not it.by_person:
                self._tasks[it.id] = tasks.create_task(runner.run(it))
            elif it.step is Step.DONE and it.node in states and self._hold_is_over(it.node):
                self._tasks[it.id] = tasks.create_task(self._look_again(it.node))

    def _hold_is_over(self, node: str) -> bool:
        now, tracked = self._client.clock(), self._nodes.states[node].node_faults.tracked_faults
        return any(
            it.healthy_since is not None
            and now - it.healthy_since >= self._hold
            and not it.hold_has_passed(self._hold)
            for it in tracked.values()
        )

    async def _look_again(self, node: str) -> None:
        """The hold ends with a report, and an agent with no news sends one only now and then."""
        with suppress(PlatformError):
            await self._ledger.watch.collector.refresh(node)
        await asyncio.sleep(4 * _PAUSE)

    def _propose(self, ledger: Ledger) -> None:
        held = {name: it.since for name, it in ledger.quarantines.items()}
        self._proposed = {name: it for name, it in self._proposed.items() if held.get(name) == it}
        for name in held.keys() - self._proposed.keys() - ledger.current_remediations().keys():
            if (seen := self._ledger.observe(name)).faults:
                why = seen.forbidden or seen.incurable
                plan = f"ask for a person: {why}" if why else plan_of(seen, self._ledger.config)
                event = Event(
                    EventType.PROPOSED, name, seen.faults[0].code, f"--remediate would {plan}"
                )
                self._ledger.emit(event)
                self._proposed[name] = held[name]


async def _obstacle(remediator: Remediator, node: str) -> Wait | None:
    try:
        return await remediator.obstacle(node)
    except PlatformError as error:
        return Wait("no-access", str(error))
