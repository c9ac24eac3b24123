"""Finds a flood of corrected ECC errors. The data is right, but the GPU is slow and at risk."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    UNSUPPORTED,
    Check,
    Verdict,
    each_gpu,
    fail,
    siblings_have,
)
from gpuvigil.core.checks.counters import Limit, judge_growth
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies

_GROWTH = Limit(signals.ECC_CORRECTED, "corrected ECC errors", in_window=1000)
_MANY, _TIMES_ITS_SIBLINGS = 1_000_000, 100
# With nothing to compare, this is GCM's limit.
_MANY_ALONE = 50_000_000


def _judge(gpu: Part, node: NodeSample, past: Past) -> Verdict:
    if gpu.values.get(signals.ECC_MODE) == 0:
        return UNSUPPORTED
    if (errors := gpu.values.get(signals.ECC_CORRECTED)) is None:
        return UNKNOWN
    if errors >= _MANY:
        told = f"{errors:,.0f} corrected ECC errors since the driver was loaded"
        siblings = sorted(node.siblings(gpu, signals.ECC_CORRECTED))
        if siblings and errors >= _TIMES_ITS_SIBLINGS * (usual := siblings[len(siblings) // 2]):
            count = sum(it <= usual for it in siblings)
            others = siblings_have(count, len(siblings), f"at most {usual:,.0f}")
            return fail(f"{told}; {others}", signals.ECC_CORRECTED)
        if not siblings and errors >= _MANY_ALONE:
            return fail(told, signals.ECC_CORRECTED)
    verdict = judge_growth(gpu, past, [_GROWTH])
    if errors >= _MANY and not verdict.evidence and node.lacks_siblings(gpu, signals.ECC_CORRECTED):
        return UNKNOWN
    return PASS if verdict is UNKNOWN and errors < _GROWTH.in_window else verdict


def _remedy(runbook: Runbook, gpu: str) -> str:
    return remedies.for_hardware(
        "The errors were corrected, so no data is lost, but the GPU may be slow.",
        f"See the counts on the node: {remedies.query(runbook, gpu, 'ECC,ROW_REMAPPER')}",
        "When the GPU is free, reset it or reboot the node.",
        "If the errors come back, send that output to your vendor.",
    )


CHECK = Check(
    name="ecc-storm",
    severity=Severity.DEGRADED,
    when="corrected errors grow fast, or are far beyond its siblings'",
    fix="reset the GPU; if the errors come back, have it checked",
    remedy=_remedy,
    needs=(signals.ECC_CORRECTED,),
    uses=(signals.ECC_MODE,),
    evaluate=each_gpu(_judge),
    counters=(signals.ECC_CORRECTED,),
)
