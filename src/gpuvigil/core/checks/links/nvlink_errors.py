"""Finds NVLinks on which errors grow. Old counts, and errors while links train, are normal."""

import shlex

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    UNKNOWN,
    UNSUPPORTED,
    Check,
    Verdict,
    each_gpu,
)
from gpuvigil.core.checks.counters import Limit, judge_growth
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies

# A recovery trains the link again. Replays and CRC errors are corrected, so a few are normal.
_LIMITS = (
    Limit(signals.NVLINK_FAILED_RECOVERIES, "failed NVLink recoveries", in_window=1),
    *(Limit(it, "NVLink recoveries", in_window=1) for it in signals.NVLINK_RECOVERIES),
    *(Limit(it, "NVLink replays", per_minute=10) for it in signals.NVLINK_REPLAYS),
    *(Limit(it, "NVLink CRC errors", per_minute=100) for it in signals.NVLINK_CRC_ERRORS),
)
_COUNTERS = tuple(it.signal for it in _LIMITS)


def _judge(gpu: Part, _: NodeSample, past: Past) -> Verdict:
    if gpu.values.get(signals.NVLINKS_UP) == 0:
        return UNSUPPORTED
    return UNKNOWN if past.links_train else judge_growth(gpu, past, _LIMITS)


def _remedy(runbook: Runbook, gpu: str) -> str:
    return remedies.for_hardware(
        "A link whose errors grow often fails some days later.",
        f"Find the link on the node: `{runbook.nvidia_smi} nvlink --errorcounters -i "
        f"{shlex.quote(gpu)}`",
        "When the node is free, reboot it.",
        "If the errors come back, send that output to your vendor.",
    )


CHECK = Check(
    name="nvlink-errors",
    severity=Severity.DEGRADED,
    when="NVLink error counters grow",
    fix="reboot the node; if the errors come back, have the GPU checked",
    remedy=_remedy,
    needs=_COUNTERS,
    uses=(signals.NVLINKS_UP,),
    evaluate=each_gpu(_judge),
    counters=_COUNTERS,
)
