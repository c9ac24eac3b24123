"""Finds a GPU whose memory repair takes effect only after a reset."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    Check,
    Verdict,
    each_gpu,
    fail,
)
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies

_WAITING = {signals.REMAP_PENDING: "a row remap", signals.RETIRED_PENDING: "a page retirement"}


def _judge(gpu: Part, _: NodeSample, __: Past) -> Verdict:
    for signal, what in _WAITING.items():
        if gpu.values.get(signal, 0) > 0:
            return fail(f"{what} waits for a GPU reset", signal)
    return UNKNOWN if gpu.values.keys().isdisjoint(_WAITING) else PASS


def _remedy(runbook: Runbook, gpu: str) -> str:
    lead = "It is not urgent. When the GPU is free, reset it or reboot the node."
    return remedies.reset_gpu(runbook, gpu, lead)


CHECK = Check(
    name="reset-pending",
    severity=Severity.DEGRADED,
    when="a row remap or a page retirement waits for a reset",
    fix="reset the GPU when it is free",
    remedy=_remedy,
    needs=tuple(_WAITING),
    evaluate=each_gpu(_judge),
)
