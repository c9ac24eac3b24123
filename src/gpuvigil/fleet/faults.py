"""Collects the faults of all nodes for the quarantine controller."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cache, partial

from gpuvigil.core.health.fault_tracking import TrackedFaults
from gpuvigil.core.health.node_condition import NodeCondition, condition_of
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.remediation.quarantine import IsolationState
from gpuvigil.fleet.turns import in_turns


class FleetFaults:
    """`nodes` is the watch's live mapping. `on_fault` is called at once for a new fault."""

    def __init__(
        self,
        nodes: Mapping[str, NodeState],
        clock: Callable[[], float],
        on_fault: Callable[[NodeState], None],
    ) -> None:
        self.news = asyncio.Event()
        self._nodes = nodes
        self._clock = clock
        self._on_fault = on_fault
        self._troubled: set[str] = set()

    def tracked_faults(
        self, machines: Mapping[str, str] | None = None
    ) -> Mapping[str, TrackedFaults]:
        in_the_fleet = cache(lambda: {gpu for it in self._nodes.values() for gpu in it.gpus})
        troubled = (self._nodes[name] for name in self._troubled if name in self._nodes)
        return {
            known.node.name: known.believed_faults(in_the_fleet)
            for known in troubled
            if machines is None or machines.get(known.node.name) == known.node.machine
        }

    def isolation_state(self) -> IsolationState:
        nodes = [known.node for known in self._nodes.values()]
        blockers = {node.name: node.restart_targets.blocker for node in nodes}
        hands_off = {
            name: it for name, it in blockers.items() if it and it.why is SkipReason.HANDS_OFF
        }
        return IsolationState({node.name: node.machine for node in nodes}, hands_off)

    async def node_conditions(self) -> dict[str, NodeCondition | None]:
        batches = in_turns(self._nodes.items())
        return {name: condition_of(known) async for batch in batches for name, known in batch}

    def adopt(self, ledger: Ledger) -> None:
        self._troubled &= self._nodes.keys()
        for name in self._troubled.union(ledger.quarantines, ledger.closed):
            if known := self._nodes.get(name):
                self._change(known, partial(known.node_faults.adopt, ledger, known.node.machine))

    def note_agent_answer(self, known: NodeState) -> None:
        answer, judgement = known.scrapes.agent_answer, known.checks.judgement
        self._change(
            known, partial(known.node_faults.note_agent_answer, answer, known.node, judgement)
        )

    def note_page(self, known: NodeState) -> None:
        self._change(
            known,
            partial(known.node_faults.note_page, known.node, known.scrapes, known.checks.judgement),
        )

    def _change(self, known: NodeState, change: Callable[[float], None]) -> None:
        name, before = known.node.name, known.node_faults.tracked_faults
        change(self._clock())
        after = known.node_faults.tracked_faults
        if self._nodes.get(name) is not known:
            return
        if after:
            self._troubled.add(name)
        else:
            self._troubled.discard(name)
        if after != before:
            self.news.set()
        if after.keys() - before.keys():
            self._on_fault(known)
