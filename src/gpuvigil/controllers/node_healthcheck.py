"""Drains and resumes a Slurm node from its own health check, by the same rules as a watch."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from gpuvigil.controllers.restore import restored_isolation
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.node_faults import NodeFaults
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.remediation.quarantine import (
    MarkChange,
    QuarantineRules,
    plan_quarantine,
    to_mark,
    with_orphan_marks,
)
from gpuvigil.core.remediation.quarantine_budget import QuarantineBudget
from gpuvigil.storage.ledger_client import LedgerClient


def follow(
    node_faults: NodeFaults,
    name: str,
    agent_answer: ReceivedReport | AgentUnreachable,
    ledger: Ledger,
    now: float,
) -> None:
    if (stamp := ledger.released.get(name, node_faults.release)) and stamp != node_faults.release:
        node_faults.release = stamp
        node_faults.acknowledge(stamp)
    held = ledger.quarantines.get(name)
    node_faults.adopt(ledger, held.machine if held else "", now)
    node_faults.note_agent_answer(agent_answer, Node(name), now)


async def reconcile_own_drain(
    node_faults: NodeFaults,
    name: str,
    agent_answer: ReceivedReport | AgentUnreachable,
    ledger_client: LedgerClient,
    isolator: Isolator,
    hold: float,
) -> AsyncIterator[MarkChange]:
    """Make the node's drain match its faults. Raises PlatformError.

    The isolator enforces the fleet's budget.
    """
    own = await restored_isolation(isolator, ledger_client)

    def edit(stored: Ledger) -> Ledger | None:
        now = ledger_client.clock()
        ledger = with_orphan_marks(stored, own, now)
        follow(node_faults, name, agent_answer, ledger, now)
        # A watch on this host may keep other nodes in the same ledger.
        others = dict.fromkeys(ledger.closed, "")
        others |= {other: held.machine for other, held in ledger.quarantines.items()}
        isolation = replace(own, machines={**others, **own.machines})
        rules = QuarantineRules(hold, QuarantineBudget(), XidPolicy({}))
        ledger = plan_quarantine(
            ledger, {name: node_faults.tracked_faults}, isolation, rules, now
        ).ledger
        return None if ledger == stored else ledger

    await ledger_client.change(edit)
    follow(node_faults, name, agent_answer, ledger_client.ledger, ledger_client.clock())
    blocker = own.blockers.get(name)
    if not (refusal := ledger_client.switched_off or (blocker and blocker.detail)):
        async for change in isolator.reconcile(
            name, to_mark(name, ledger_client.ledger, node_faults.tracked_faults, own)
        ):
            yield change
    elif node_faults.tracked_faults:
        raise PlatformError(refusal)
