"""Finds a GPU that the node's power supply slows down with the power brake signal."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    Check,
    Status,
    Verdict,
    each_gpu,
    fail,
)
from gpuvigil.core.checks.gpu import clocks
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP

_MOST_OF_THE_TIME = 0.5


def _judge(gpu: Part, _: NodeSample, past: Past) -> Verdict:
    if clocks.reasons(gpu) & clocks.POWER_BRAKE:
        return fail(f"the power brake holds its clock down{clocks.told(gpu)}", signals.CLOCK_EVENTS)
    share = clocks.share_of_time(gpu, past, signals.BRAKE_TIME)
    if share and share >= _MOST_OF_THE_TIME:
        return fail(f"the power brake was on for {share:.0%} of the time", signals.BRAKE_TIME)
    if int(gpu.values.get(signals.CLOCK_EVENTS, 0)) & (clocks.POWER_BRAKE | clocks.HW_SLOWDOWN):
        # The clock may fall with no change of the reasons, so the check must run again.
        return Verdict(Status.PASS, signals=(signals.SM_CLOCK,))
    return PASS if share is not None or signals.CLOCK_EVENTS in gpu.values else UNKNOWN


def _remedy(runbook: Runbook, gpu: str) -> str:
    return remedies.for_hardware(
        "Check the node's power supplies. The GPU itself is usually fine.",
        f"Confirm it on the node: {remedies.query(runbook, gpu, 'PERFORMANCE')}",
        f"Look for a failed power supply: `{runbook.as_root} ipmitool sel elist`",
        "Check that each power cable is plugged in and has power.",
    )


CHECK = Check(
    name="power-brake",
    severity=Severity.DEGRADED,
    when="an outside signal holds the clocks down",
    fix="check the node's power supplies",
    remedy=_remedy,
    needs=(signals.CLOCK_EVENTS, signals.BRAKE_TIME),
    uses=(GPU_TEMP, signals.SM_CLOCK, signals.MAX_SM_CLOCK),
    evaluate=each_gpu(_judge),
    is_noisy=True,
)
