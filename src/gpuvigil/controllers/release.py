"""Carries out `gpuvigil release`: returns a node or a GPU to service. It needs no watch."""

from collections.abc import Callable, Sequence

from gpuvigil.controllers.restore import restored_isolation
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.ledger import Ledger, with_acknowledged, with_release
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.core.remediation.quarantine import (
    IsolationState,
    with_marks_closed,
    with_orphan_marks,
)
from gpuvigil.core.text import counted, listed, slot_of
from gpuvigil.storage.ledger_client import LedgerClient


async def release(
    ledger_client: LedgerClient,
    isolator: Isolator | None,
    node: str | None,
    gpu: str | None,
    say: Callable[[str], None],
) -> bool:
    """Release one GPU, one node or all nodes. Return False if a node stays out of service."""
    ledger, isolation = await ledger_client.read(), IsolationState({})
    try:
        isolation = (
            await restored_isolation(isolator, ledger_client, by_person=True)
            if isolator
            else isolation
        )
    except PlatformError:
        # A user who does not use quarantine may have no permission to read marks.
        if ledger.quarantines:
            raise
        isolator = None

    def with_marked(ledger: Ledger) -> Ledger:
        return with_orphan_marks(ledger, isolation, ledger_client.clock())

    async def record(edit: Callable[[Ledger], Ledger]) -> None:
        await ledger_client.change(
            lambda stored: with_marks_closed(held := with_marked(stored), edit(held), isolation),
            prune=False,
        )

    if node and gpu:
        names, faults = [node], _faults_of(with_marked(ledger), node, gpu)
        await record(lambda ledger: with_acknowledged(ledger, node, faults))
        say(f"Released {gpu} on {node}")
    else:
        names = _names(ledger, isolation, node)
        await record(lambda ledger: with_release(ledger, names, ledger_client.clock()))
        say(f"Released {counted(len(names), 'node')}: {listed(names)}")

    removed_all = True
    for name in filter(isolation.marked.__contains__, names):
        assert isolator
        try:
            async for change in isolator.reconcile(name, ledger_client.ledger.held(name)):
                say(f"{name}: {change.detail}")
        except PlatformError as error:
            say(
                f"{name}: a mark could not be removed; run this command again, or let a watch "
                f"remove it: {error}"
            )
            removed_all = False
    others = [name for name in names if node or name in ledger.quarantines]
    return _name_others_drains(others, ledger, isolation, say) and removed_all


def _name_others_drains(
    names: Sequence[str], ledger: Ledger, isolation: IsolationState, say: Callable[[str], None]
) -> bool:
    """Print the nodes that someone else has drained.

    False if such a drain may have replaced ours.
    """
    blockers = {name: it for name in names if (it := isolation.blockers.get(name))}
    drained = [name for name, it in blockers.items() if it.why is SkipReason.MANAGED]
    for name in drained:
        say(
            f"{name}: it gets no jobs, since {blockers[name].detail}. To return it to service, "
            f"run `scontrol update NodeName={name} State=RESUME`"
        )
    return not any(name in ledger.quarantines or name in isolation.overwritten for name in drained)


def _names(ledger: Ledger, isolation: IsolationState, node: str | None) -> list[str]:
    known = {*ledger.counts, *ledger.released, *ledger.quarantines, *isolation.marked}
    known |= {attempt.node for attempt in ledger.attempts}
    if node and node not in known and node not in isolation.machines:
        raise InputError(f"the ledger has no node named {node}")
    return [node] if node else sorted(known)


def _faults_of(ledger: Ledger, node: str, gpu: str) -> Sequence[Fault]:
    held = ledger.held(node)
    named = [it for it in held if it.gpu.lower() == gpu.lower() or it.pci == slot_of(gpu) != ""]
    if not named:
        others = listed([fault.gpu or fault.pci or "the whole node" for fault in held], 8)
        hint = f"give the UUID or PCI address of one of: {others}" if held else "it has none"
        raise InputError(f"{gpu} is not a quarantined GPU of {node}: {hint}")
    return named
