"""A person accepts a node or a GPU as it is. It needs no watch to be running."""

from collections.abc import Callable, Sequence

from gpuvigil.control.keeper import Keeper
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.ledger import Ledger, with_release, with_waiver
from gpuvigil.core.platform import Marker
from gpuvigil.core.quarantine import Survey, with_marks_closed, with_strays
from gpuvigil.core.witness import Fault
from gpuvigil.core.words import counted, listed, slot_of


async def release(
    keeper: Keeper,
    marker: Marker | None,
    node: str | None,
    gpu: str | None,
    say: Callable[[str], None],
) -> bool:
    """With no node, all are released. False if a mark could not be lifted."""
    ledger, survey = await keeper.read(), Survey({})
    try:
        survey = await marker.survey() if marker else survey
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
    return lifted_all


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
