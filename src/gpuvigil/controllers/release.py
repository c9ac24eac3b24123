"""Carries out `gpuvigil release`: returns a node or a GPU to service. It needs no watch."""

from collections.abc import Callable, Container, Mapping, Sequence

from gpuvigil.controllers.restore import restored_isolation
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.ledger import Ledger, with_acknowledged, with_release, with_results
from gpuvigil.core.model.remediation import Step
from gpuvigil.core.model.restart_targets import SkipReason
from gpuvigil.core.model.status import CheckStatus
from gpuvigil.core.remediation.quarantine import (
    IsolationState,
    with_marks_closed,
    with_orphan_marks,
)
from gpuvigil.core.text import counted, listed, span
from gpuvigil.storage.ledger_client import LedgerClient


async def release(
    ledger_client: LedgerClient,
    isolator: Isolator | None,
    node: str | None,
    gpu: str | None,
    say: Callable[[str], None],
    reported: Mapping[str, Sequence[Fault]] = {},
    may_release: Callable[[list[tuple[str, Fault]]], bool] = lambda _: True,
    results: Mapping[str, Sequence[CheckStatus]] = {},
    own: Container[str] | None = None,
) -> bool:
    """Release one GPU, one node or all nodes. Return False if a node stays out of service.

    `reported` has faults that a watch knows, also those that are not in quarantine. `may_release`
    gets the faults that would be closed, with their nodes. `results` has the changed links and
    ports, and the failed checks, that a watch knows. With `own`, other nodes' marks stay.
    """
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
    isolation = isolation if own is None else isolation.only(own)

    def with_marked(ledger: Ledger) -> Ledger:
        return with_orphan_marks(ledger, isolation, ledger_client.clock())

    async def record(edit: Callable[[Ledger], Ledger]) -> None:
        await ledger_client.change(
            lambda stored: with_marks_closed(held := with_marked(stored), edit(held), isolation),
            prune=False,
        )

    held = with_marked(ledger)
    names = [node] if node else sorted({*_known_nodes(held, isolation), *reported})
    faults = {name: _faults_of(held, reported, name) for name in names}
    if node and gpu:
        faults[node] = _faults_on(gpu, node, faults[node])
    if not may_release([(name, fault) for name in names for fault in faults[name]]):
        say("Nothing was released.")
        return False

    gpus = {fault.gpu for name in names for fault in faults[name]}
    accepted = {
        name: [it for it in results.get(name, ()) if not gpu or it.gpu in gpus] for name in names
    }

    def edit(ledger: Ledger) -> Ledger:
        _refuse_before_a_reboot(ledger, names, ledger_client.clock())
        for name in names:
            ledger = with_acknowledged(ledger, name, faults[name])
            ledger = with_results(ledger, name, (it.accepts for it in accepted[name]))
        return ledger if gpu else with_release(ledger, names, ledger_client.clock())

    await record(edit)
    _name_accepted(accepted, say)
    say(
        f"Released {gpu} on {node}"
        if gpu
        else f"Released {counted(len(names), 'node')}: {listed(names)}"
    )

    marked = [name for name in names if name in isolation.marked]
    removed_all = not isolator or await _remove_marks(isolator, ledger_client.ledger, marked, say)
    others = [name for name in names if node or name in ledger.quarantines]
    return _name_others_drains(others, ledger, isolation, say) and removed_all


def _refuse_before_a_reboot(ledger: Ledger, names: Sequence[str], now: float) -> None:
    """The node would get new work, and then reboot. Raises InputError."""
    for it in map(ledger.current_remediations().get, names):
        if it and it.step in (Step.RESETTING, Step.REBOOTING) and it.issued and now < it.deadline:
            raise InputError(
                f"{it.node} is {it.step} now, so nothing was released. That step ends within "
                f"{span(it.deadline - now)}"
            )


def _name_accepted(
    accepted: Mapping[str, Sequence[CheckStatus]], say: Callable[[str], None]
) -> None:
    for name, of_node in accepted.items():
        for it in of_node:
            say(f"{name}: accepted {it.check}: {it.evidence}")


async def _remove_marks(
    isolator: Isolator, ledger: Ledger, names: Sequence[str], say: Callable[[str], None]
) -> bool:
    """Return False if a mark stays that the ledger no longer calls for."""
    removed_all = True
    for name in names:
        try:
            async for change in isolator.reconcile(name, ledger.held(name)):
                say(f"{name}: {change.detail}")
        except PlatformError as error:
            say(
                f"{name}: a mark could not be removed; run this command again, or let a watch "
                f"remove it: {error}"
            )
            removed_all = False
    return removed_all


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


def _known_nodes(ledger: Ledger, isolation: IsolationState) -> set[str]:
    known = {*ledger.counts, *ledger.released, *ledger.quarantines, *isolation.marked}
    return known | {attempt.node for attempt in ledger.attempts}


def _faults_of(ledger: Ledger, reported: Mapping[str, Sequence[Fault]], node: str) -> list[Fault]:
    return list(
        {it.device_key: it for it in (*ledger.held(node), *reported.get(node, ()))}.values()
    )


def _faults_on(gpu: str, node: str, faults: Sequence[Fault]) -> list[Fault]:
    if named := [fault for fault in faults if fault.gpu_name.matches(gpu)]:
        return named
    others = listed([str(it.gpu_name) if it.device_key else "the whole node" for it in faults], 8)
    hint = f"these have one: {others}" if faults else "none of its GPUs has one"
    raise InputError(f"{gpu} is not a GPU with a fault on {node}; {hint}")
