"""Finds a PCIe link on which errors grow. Old counts are normal: they start at each reset."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    Check,
    Verdicts,
)
from gpuvigil.core.checks.counters import Limit, judge_growth
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies

# DCGM's limits for an x16 link, by generation. A faster link may have more errors.
_PER_MINUTE, _FOR_THE_FASTEST = {3: 9, 4: 17}, 32
_UNCORRECTED = (
    Limit(signals.AER_NONFATAL, "non-fatal AER errors", in_window=1),
    Limit(signals.AER_FATAL, "fatal AER errors", in_window=1),
)
_CORRECTED = {
    signals.PCIE_REPLAYS: "PCIe replays",
    signals.PCIE_CORRECTED: "corrected PCIe errors",
    signals.AER_CORRECTED: "corrected AER errors",
}
_COUNTERS = (*_CORRECTED, *(it.signal for it in _UNCORRECTED))


def _evaluate(node: NodeSample, past: Past) -> Verdicts:
    nics = (port for port in node.ports or () if not port.values.keys().isdisjoint(_COUNTERS))
    return {part.key: judge_growth(part, past, _limits(part)) for part in (*node.gpus, *nics)}


def _limits(part: Part) -> list[Limit]:
    most = _PER_MINUTE.get(int(part.values.get(signals.PCIE_MAX_GEN, 0)), _FOR_THE_FASTEST)
    return [*(Limit(*it, per_minute=most) for it in _CORRECTED.items()), *_UNCORRECTED]


def _remedy(runbook: Runbook, _: str) -> str:
    return remedies.for_hardware(
        "The link is noisy, and the card may fall off the bus later.",
        f"Look for AER errors on the node: `{runbook.as_root} journalctl -k --grep AER`",
        "Ask your vendor to reseat the card, and to check its riser and cables.",
    )


CHECK = Check(
    name="pcie-errors",
    severity=Severity.DEGRADED,
    when="replays or AER errors grow",
    fix="have the card reseated",
    remedy=_remedy,
    needs=_COUNTERS,
    uses=(signals.PCIE_MAX_GEN,),
    evaluate=_evaluate,
    counters=_COUNTERS,
)
