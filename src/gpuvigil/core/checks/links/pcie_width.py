"""Finds a PCIe link that is narrower than it should be, or slower under load.

The maximum width is no reference, because many nodes are wired with fewer lanes.
"""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    Check,
    Comparison,
    Status,
    Usual,
    Verdict,
    Verdicts,
    fail,
    most_have,
    siblings_have,
)
from gpuvigil.core.checks.gpu import clocks
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import PartName, Severity, Trait, Traits
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.model.scrape import GPU_UTIL
from gpuvigil.core.monitoring import remedies

_BUSY = 50
_IDLE = Verdict(Status.PASS, signals=(signals.PCIE_GEN,))


def _evaluate(node: NodeSample, past: Past) -> Verdicts:
    nics = (port for port in node.ports or () if signals.PCIE_WIDTH in port.values)
    return {part.key: _judge(part, node, past) for part in (*node.gpus, *nics)}


def _judge(part: Part, node: NodeSample, past: Past) -> Verdict:
    width = part.values.get(signals.PCIE_WIDTH)
    if width and (narrow := _narrow(part, width, node, past)):
        return UNKNOWN if _saves_power(part) else narrow
    speed = _speed(part, node, past)
    is_known = width and (_is_highest(part) or not node.lacks_siblings(part, signals.PCIE_WIDTH))
    return speed if is_known or speed.status is Status.FAIL else UNKNOWN


def _narrow(part: Part, width: float, node: NodeSample, past: Past) -> Verdict | None:
    told, signal = f"x{width:.0f}", signals.PCIE_WIDTH
    before, siblings = past.best(part, signal), node.siblings(part, signal)
    if before > width:
        return fail(f"{told}; it was x{before}", signal, state=told)
    if not _is_highest(part) and (usual := most_have(siblings, above=width)):
        others = siblings_have(sum(it >= usual for it in siblings), len(siblings), f"x{usual:.0f}")
        return fail(f"{told}; {others}", signal, state=told, by_siblings=True)
    return None


def _speed(part: Part, node: NodeSample, past: Past) -> Verdict:
    """An idle GPU may drop to generation 1, so only a busy one is judged."""
    if not (gen := part.values.get(signals.PCIE_GEN)):
        return PASS
    siblings = node.siblings(part, signals.PCIE_GEN)
    due = part.values.get(signals.PCIE_MAX_GEN) or most_have(siblings, above=gen) or 0
    if gen >= (due := max(due, past.best(part, signals.PCIE_GEN))):
        return PASS
    if not _is_busy(part):
        return _IDLE
    evidence = f"generation {gen:.0f} under load; it should be {due:.0f}"
    return fail(evidence, signals.PCIE_GEN, state=f"generation {gen:.0f}")


def _is_busy(part: Part) -> bool:
    is_nic = part.key == part.slot
    return is_nic or (clocks.load(part) or 0) >= _BUSY


def _saves_power(part: Part) -> bool:
    """Some idle cards also switch lanes off, when they lower the link's speed."""
    return part.values.get(signals.PCIE_GEN) == 1 and not _is_busy(part)


def _is_highest(part: Part) -> bool:
    return 0 < part.values.get(signals.PCIE_MAX_WIDTH, 0) <= part.values[signals.PCIE_WIDTH]


def _traits(node: NodeSample, _: Past) -> Traits:
    return {
        f"{part.model} {part.label}": Trait(int(width), part.name, _is_highest(part))
        for part in node.parts
        if (width := part.values.get(signals.PCIE_WIDTH))
        and (_is_highest(part) or not _saves_power(part))
    }


def _compare(own: Traits, usual: Usual) -> dict[PartName, Verdict]:
    verdicts = {}
    for label, trait in own.items():
        width, due = trait.value, usual.get(label)
        if width == due:
            verdicts[trait.part] = PASS
        elif trait.is_below(due):
            verdicts[trait.part] = fail(f"x{width}; like nodes have x{due}", state=f"x{width}")
    return verdicts


def _remedy(runbook: Runbook, _: str) -> str:
    return remedies.for_hardware(
        "Transfers over this link are slow.",
        f"Compare LnkCap with LnkSta on the node: `{runbook.as_root} lspci -vv`",
        "When the node is free, power cycle it, so that the link trains again.",
        "If the link stays narrow or slow, ask your vendor to reseat the card and its riser.",
    )


CHECK = Check(
    name="pcie-width",
    severity=Severity.DEGRADED,
    when="a GPU's or a NIC's link is narrower than its like, or slower under load",
    fix="power cycle the node; if that does not help, have the card reseated",
    remedy=_remedy,
    needs=(signals.PCIE_WIDTH, signals.PCIE_GEN),
    uses=(signals.PCIE_MAX_WIDTH, signals.PCIE_MAX_GEN, GPU_UTIL),
    evaluate=_evaluate,
    comparison=Comparison(_traits, _compare),
    is_noisy=True,
    remembers={signals.PCIE_WIDTH: max, signals.PCIE_GEN: max},
)
