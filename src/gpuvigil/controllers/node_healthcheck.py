"""Drains and resumes a Slurm node from its own health check, by the same rules as a watch."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from gpuvigil.controllers.restore import restored_isolation
from gpuvigil.core.checks.node_checks import CheckRules, NodeChecks
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.node_faults import NodeFaults
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.model.agent_report import ReceivedReport
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Ledger, with_accepted_results
from gpuvigil.core.remediation.quarantine import (
    MarkChange,
    QuarantineRules,
    plan_quarantine,
    to_mark,
    with_orphan_marks,
)
from gpuvigil.core.remediation.quarantine_budget import QuarantineBudget
from gpuvigil.storage.ledger_client import LedgerClient


@dataclass(frozen=True)
class OwnNode:
    """The node on which the health check runs, and what this run has seen."""

    node: Node
    answer: ReceivedReport
    faults: NodeFaults
    checks: NodeChecks
    rules: CheckRules

    def follow(self, ledger: Ledger, now: float) -> None:
        name, faults, checks = self.node.name, self.faults, self.checks
        if (stamp := ledger.released.get(name, faults.release)) and stamp != faults.release:
            faults.release = stamp
            faults.acknowledge(stamp)
            checks.acknowledge(stamp)
        held = ledger.quarantines.get(name)
        faults.adopt(ledger, held.machine if held else "", now)
        checks.adopt(ledger.accepted.get(name, ()))
        checks.note_agent_answer(self.answer)
        judgement = checks.judge(self.node, self.rules, {}, now)
        faults.note_agent_answer(self.answer, self.node, judgement, now)

    async def keep_accepted(self, ledger_client: LedgerClient) -> None:
        """Store what a `release` has accepted, and end that where a check passes again."""

        def edit(stored: Ledger) -> Ledger | None:
            self.follow(stored, ledger_client.clock())
            ledger = with_accepted_results(stored, {self.node.name: self.checks.accepted})
            return None if ledger == stored else ledger

        await ledger_client.change(edit)


async def reconcile_own_drain(
    own: OwnNode, ledger_client: LedgerClient, isolator: Isolator, hold: float
) -> AsyncIterator[MarkChange]:
    """Make the node's drain match its faults. Raises PlatformError.

    The isolator enforces the fleet's budget.
    """
    marks, name = await restored_isolation(isolator, ledger_client), own.node.name

    def edit(stored: Ledger) -> Ledger | None:
        now = ledger_client.clock()
        ledger = with_orphan_marks(stored, marks, now)
        own.follow(ledger, now)
        # A watch on this host may keep other nodes in the same ledger.
        others = dict.fromkeys(ledger.closed, "")
        others |= {other: held.machine for other, held in ledger.quarantines.items()}
        isolation = replace(marks, machines={**others, **marks.machines})
        rules = QuarantineRules(hold, QuarantineBudget(), XidPolicy({}), own.rules.not_failed)
        ledger = plan_quarantine(
            ledger, {name: own.faults.tracked_faults}, isolation, rules, now
        ).ledger
        return None if ledger == stored else ledger

    await ledger_client.change(edit)
    own.follow(ledger_client.ledger, ledger_client.clock())
    blocker, tracked_faults = marks.blockers.get(name), own.faults.tracked_faults
    if not (refusal := ledger_client.switched_off or (blocker and blocker.detail)):
        faults = to_mark(name, ledger_client.ledger, tracked_faults, marks)
        async for change in isolator.reconcile(name, faults):
            yield change
    elif tracked_faults:
        raise PlatformError(refusal)
