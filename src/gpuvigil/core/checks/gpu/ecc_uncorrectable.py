"""Finds uncorrectable ECC errors. The lifetime count is not used: it outlasts the repair."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    UNSUPPORTED,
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
from gpuvigil.core.text import counted


def _judge(gpu: Part, _: NodeSample, __: Past) -> Verdict:
    if gpu.values.get(signals.ECC_MODE) == 0:
        return UNSUPPORTED
    if (errors := gpu.values.get(signals.ECC_UNCORRECTED)) is None:
        return UNKNOWN
    if errors <= 0:
        return PASS
    count = counted(int(errors), "uncorrectable ECC error")
    return fail(f"{count} since the driver was loaded", signals.ECC_UNCORRECTED)


def _remedy(runbook: Runbook, gpu: str) -> str:
    lead = "Reset the GPU, or reboot the node. If new errors follow, have the GPU checked."
    return remedies.reset_gpu(runbook, gpu, lead)


CHECK = Check(
    name="ecc-uncorrectable",
    severity=Severity.DEGRADED,
    when="uncorrectable errors since the driver was loaded",
    fix="reset the GPU, or reboot the node",
    remedy=_remedy,
    needs=(signals.ECC_UNCORRECTED,),
    uses=(signals.ECC_MODE,),
    evaluate=each_gpu(_judge),
)
