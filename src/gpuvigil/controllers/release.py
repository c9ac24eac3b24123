"""A person accepts a node or a GPU as it is. It needs no watch to be running."""

from collections.abc import Callable, Sequence

from gpuvigil.controllers.restore import restored_survey
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.interfaces import Marker
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.ledger import Ledger, with_release, with_waiver
from gpuvigil.core.model.restart_targets import Why
from gpuvigil.core.remediation.quarantine import Survey, with_marks_closed, with_strays
from gpuvigil.core.text import counted, listed, slot_of
from gpuvigil.storage.ledger_client import Keeper


async def release(
    keeper: Keeper,
    marker: Marker | None,
    node: str | None,
    gpu: str | None,
    say: Callable[[str], None],
) -> bool:
    """With no node, all are released. False if one that we held stays out of service."""
    ledger, survey = await keeper.read(), Survey({})
    try:
        survey = await restored_survey(marker, keeper, by_person=True) if marker else survey
    except PlatformError:
        # Whoever uses no quarantine need not be allowed to see marks.
        if ledger.quarantines:
            raise
        marker = None

    def with_marked(ledger: Ledger) -> Ledger:
        return with_strays(ledger, survey, keeper.clock())

    async def record(edit: Callable[[Ledger], Ledger]) -> None:
        await keeper.change(
            lambda stored: with_marks_closed(held := with_marked(stored), edit(held), survey),
            prune=False,
        )

    if node and gpu:
        names, faults = [node], _faults_of(with_marked(ledger), node, gpu)
        await record(lambda ledger: with_waiver(ledger, node, faults))
        say(f"Released {gpu} on {node}")
    else:
        names = _names(ledger, survey, node)
        await record(lambda ledger: with_release(ledger, names, keeper.clock()))
        say(f"Released {counted(len(names), 'node')}: {listed(names)}")

    lifted_all = True
    for name in filter(survey.marked.__contains__, names):
        assert marker
        try:
            async for change in marker.settle(name, keeper.ledger.held(name)):
                say(f"{name}: {change.detail}")
        except PlatformError as error:
            say(f"{name}: a mark stays until a watch or another release lifts it: {error}")
            lifted_all = False
    others = [name for name in names if node or name in ledger.quarantines]
    return _name_others_drains(others, ledger, survey, say) and lifted_all


def _name_others_drains(
    names: Sequence[str], ledger: Ledger, survey: Survey, say: Callable[[str], None]
) -> bool:
    """False if one of them has taken the place of ours, or may have."""
    vetoes = {name: it for name in names if (it := survey.vetoes.get(name))}
    drained = [name for name, it in vetoes.items() if it.why is Why.MANAGED]
    for name in drained:
        say(
            f"{name}: it gets no jobs, since {vetoes[name].detail}. When that is settled, run "
            f"`scontrol update NodeName={name} State=RESUME`"
        )
    return not any(name in ledger.quarantines or name in survey.overwritten for name in drained)


def _names(ledger: Ledger, survey: Survey, node: str | None) -> list[str]:
    known = {*ledger.counts, *ledger.released, *ledger.quarantines, *survey.marked}
    known |= {attempt.node for attempt in ledger.attempts}
    if node and node not in known and node not in survey.machines:
        raise InputError(f"the ledger has nothing on a node named {node}")
    return [node] if node else sorted(known)


def _faults_of(ledger: Ledger, node: str, gpu: str) -> Sequence[Fault]:
    held = ledger.held(node)
    named = [it for it in held if it.gpu.lower() == gpu.lower() or it.pci == slot_of(gpu) != ""]
    if not named:
        others = listed([fault.gpu or fault.pci or "the whole node" for fault in held], 8)
        hint = f"give the UUID or PCI address of one of: {others}" if held else "it has none"
        raise InputError(f"{gpu} is no quarantined GPU of {node}: {hint}")
    return named
