"""What a platform may publish of a node, beyond the marks that keep work away."""

from msgspec import Struct

from gpuvigil.core.model.agent_report import DriverState, Health, Witness
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.monitoring.node_state import Dossier
from gpuvigil.core.text import listed

WELL = "GpusWell"


class Hint(Struct, frozen=True):
    """A harmless XID, or with none, a GPU whose faults would not be seen."""

    gpu: str | None
    """None for all of the node's."""
    xid: int | None = None
    instances: tuple[str, ...] | None = None


class Outlook(Struct, frozen=True):
    healthy: bool | None
    reason: str
    message: str
    """It has no time or count in it, so that it is rewritten only when something changes."""
    hints: tuple[Hint, ...] = ()


def outlook_of(known: Dossier) -> Outlook | None:
    """None until the node was looked at, and its agent asked."""
    history = known.history
    if not known.steady or (known.node.agent and not history.word):
        return None
    is_heard = known.node.agent or (history.by_agent and known.node.source)
    witness = history.witness if is_heard and history.witness and history.witness.trusted else None
    hints = _hints(witness) if witness else (Hint(None),)
    cases = known.docket.cases.values()
    on_the_page = history.agent_rows.faults if history.agent_rows and not witness else ()
    rumours = {it.gpu or None for it in (*on_the_page, *(case.fault for case in cases))}
    rumours -= {it.fault.gpu or None for it in cases if it.trusted}
    faults = [it for it in known.findings if it.kind is Kind.GPU and it.gpu not in rumours]
    if faults:
        named = sorted({f"{it.code} on {it.gpu}" if it.gpu else it.code for it in faults})
        return Outlook(False, "GpuFaulty", listed(named, 8), hints)
    if not witness:
        return Outlook(None, "NoAgent", "no agent of ours is heard on this node", hints)
    report = witness.report
    if any(known.docket.is_released(it) for it in report.faults if not it.over):
        return Outlook(
            False, "FaultReleased", "a fault stands, and was released by a person", hints
        )
    if report.driver.state is not DriverState.READY:
        return Outlook(None, "DriverNotReady", f"the agent says: {report.driver.state}", hints)
    due = 0 if known.node.partly_hidden else known.node.expected or 0
    if len(report.gpus) < max(due, 1) or any(gpu.health is not Health.WELL for gpu in report.gpus):
        return Outlook(None, "GpuUnseen", "not every GPU answers the agent", hints)
    if causes := sorted({it.cause for it in known.docket.unknowns}):
        return Outlook(None, "FaultsUnknown", f"a fault may be unseen: {listed(causes)}", hints)
    if not all(gpu.monitored for gpu in report.gpus):
        return Outlook(None, "FaultsUnknown", "the agent does not see every GPU's XIDs", hints)
    return Outlook(True, WELL, "every GPU answers, and none has a standing fault", hints)


def _hints(witness: Witness) -> tuple[Hint, ...]:
    harmless = (
        Hint(seen.gpu, seen.harmless_xid, seen.instances)
        for seen in witness.report.sightings
        if seen.gpu and seen.harmless_xid is not None
    )
    unseen = (Hint(gpu.uuid) for gpu in witness.report.gpus if gpu.uuid and not gpu.monitored)
    return *harmless, *unseen
