"""Builds a watch's status from its nodes, and stores it beside the ledger when it changes."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.fault_findings import short_fix
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.interfaces import Store
from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.inventory import State
from gpuvigil.core.model.restart_targets import Refusal
from gpuvigil.core.model.status import (
    HEARTBEAT,
    VERSION,
    AffectedStatus,
    BudgetStatus,
    CheckStatus,
    FaultStatus,
    FindingStatus,
    NodeStatus,
    WatchStatus,
)
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.monitoring.report import state_of
from gpuvigil.core.text import natural_order
from gpuvigil.fleet.history.writer import HistoryWriter
from gpuvigil.fleet.turns import in_turns
from gpuvigil.fleet.watch import Watch
from gpuvigil.storage.status_json import STATUS, load_status, packed_status

log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0
_SHOWN_NOTES = (Code.FAULT_RELEASED, Code.POLICY_INVALID)
_WORST_FIRST = (State.FAULTY, State.BLIND, State.UNKNOWN, State.DOWN, State.PAUSED, State.OK)
# With this many nodes, building the status takes long enough to do it less often.
_NODES_PER_SECOND = 500


class StatusWriter:
    def __init__(
        self,
        watch: Watch,
        config: Config,
        clock: Callable[[], float],
        refusals: Callable[[], Mapping[str, Refusal]],
        history: HistoryWriter,
    ) -> None:
        self._history = history
        self.changed = asyncio.Event()
        """Set it to have the status written soon."""
        self._watch, self._config, self._clock, self._refusals = watch, config, clock, refusals

    async def nodes_by_attention(self) -> tuple[list[NodeStatus], dict[str, list[str]]]:
        """Return the nodes that need attention, the worst first, and the others by state."""
        nodes, refusals = self._watch.nodes, self._refusals()
        troubled, others = [], defaultdict[str, list[str]](list)
        async for batch in in_turns(nodes.states.items()):
            for name, known in batch:
                state = state_of(known.debounced.shown) if known.debounced else State.UNKNOWN
                is_quiet = state is State.OK and not any(map(_is_shown, known.findings))
                if (is_quiet and not known.judgement.degraded) or state is State.EXCLUDED:
                    others[state].append(name)
                else:
                    refusal = refusals.get(name)
                    troubled.append(_node_status(known, state, refusal, nodes.policy.xids))
        troubled.sort(key=lambda it: (_WORST_FIRST.index(State(it.state)), natural_order(it.name)))
        return troubled, others

    async def status(self) -> WatchStatus:
        nodes, config = self._watch.nodes, self._config
        troubled, others = await self.nodes_by_attention()
        held, shares = nodes.ledger.quarantines.keys(), nodes.quarantine_budget().shares
        return WatchStatus(
            VERSION,
            self._clock(),
            config.watch.interval,
            config.quarantine.hold,
            config.repair.enabled,
            config.quarantine.enabled,
            tuple(BudgetStatus(it.pool, it.used(held), it.most) for it in shares),
            _findings(self._watch.reporter.announced),
            tuple(replace(it, affected=self._affected(it.name)) for it in troubled),
            {state: tuple(names) for state, names in others.items()},
            self._history.trouble,
            config.remediation.enabled,
            nodes.is_narrowed,
        )

    def _affected(self, node: str) -> tuple[AffectedStatus, ...]:
        return tuple(
            AffectedStatus(it.code, it.gpu.uuid or None, it.workloads or (), it.process)
            for it in self._history.open_on(node)
            if it.affected
        )

    async def run(self, store: Store, is_ours: Callable[[], bool]) -> None:
        """`is_ours` says whether this replica is the one that writes."""
        written, trouble = None, ""
        while True:
            self.changed.clear()
            if (
                is_ours()
                and self._watch.scheduler.is_alive
                and _is_due(written, now := await self.status())
            ):
                try:
                    if now.acts or not await _has_a_better_one(store, written, now):
                        await store.write_document(STATUS, packed_status(now))
                        written, trouble = now, ""
                except PlatformError as error:
                    if str(error) != trouble:
                        log.warning("`gpuvigil status` will show old data: %s", error)
                    trouble = str(error)
            size = len(self._watch.nodes.states)
            await asyncio.sleep(max(_SHORTEST_PAUSE, size / _NODES_PER_SECOND))
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self._config.watch.interval, _LONGEST_PAUSE)):
                    await self.changed.wait()


async def _has_a_better_one(store: Store, written: WatchStatus | None, now: WatchStatus) -> bool:
    """Return whether another running watch acts or sees more nodes. Its status must stay."""
    try:
        stored = await load_status(store)
    except PlatformError:
        return False
    if not stored or stored.is_stale(now.time) or (written and stored.time == written.time):
        return False
    return stored.acts or len(stored.names) > len(now.names)


def _is_due(written: WatchStatus | None, now: WatchStatus) -> bool:
    if not written or now.time - written.time >= HEARTBEAT:
        return True
    return replace(now, time=written.time) != written


def _is_shown(finding: Finding) -> bool:
    return finding.code.kind is not Kind.NOTE or finding.code in _SHOWN_NOTES


def _findings(findings: Iterable[Finding]) -> tuple[FindingStatus, ...]:
    return tuple(
        FindingStatus(it.code, it.kind, it.evidence, it.remedy, it.gpu)
        for it in sorted(filter(_is_shown, findings), key=Finding.sort_key)
    )


def _node_status(
    known: NodeState, state: State, refusal: Refusal | None, xids: XidPolicy
) -> NodeStatus:
    node_faults = known.node_faults
    faults = [
        FaultStatus(it.fault, short_fix(it.fault, xids), healthy_since=it.healthy_since)
        for it in node_faults.tracked_faults.values()
        if not it.acknowledged
    ]
    faults += [FaultStatus(it, short_fix(it, xids), released=True) for it in node_faults.released]
    unavailable = known.debounced.shown.node.unavailable if known.debounced else None
    return NodeStatus(
        known.node.name,
        state.value,
        known.host,
        unavailable.reason if unavailable else "",
        _findings(known.findings),
        tuple(faults),
        refusal.why.value if refusal else "",
        refusal.detail if refusal else "",
        tuple(
            CheckStatus(
                it.check,
                it.severity.value,
                it.gpu,
                it.described,
                it.remedy,
                it.result.id if it.result.id in known.checks.seen_at else "",
            )
            for it in known.judgement.found
            if not it.is_released
        ),
        known.judgement.skipped,
    )
