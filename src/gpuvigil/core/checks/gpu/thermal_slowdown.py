"""Finds a GPU that heat slows down. An idle clock and the power cap are normal."""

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

# For a page that does not have the GPU's own limit. Data centre GPUs slow down at 95 °C or less.
_HOTTER_THAN_ANY_LIMIT = 95
# A cool GPU can show a software thermal slowdown for a moment, when its clock changes.
_COOL_GPU, _COOL_MEMORY = 50, 70
_MOST_OF_THE_TIME = 0.5
_NEEDS = (signals.CLOCK_EVENTS, *signals.THERMAL_TIMES)
_ONLY_TEMPERATURE = Verdict(Status.PARTIAL)


def _judge(gpu: Part, _: NodeSample, past: Past) -> Verdict:
    values = gpu.values
    heat = values.get(GPU_TEMP)
    if heat and heat >= (values.get(signals.SLOWDOWN_TEMP) or _HOTTER_THAN_ANY_LIMIT):
        return fail(f"it is at {heat:.0f} °C, where a GPU slows down", GPU_TEMP)
    if values.keys().isdisjoint(_NEEDS):
        return _ONLY_TEMPERATURE if heat else UNKNOWN
    is_cool = heat and heat < _COOL_GPU and values.get(signals.MEMORY_TEMP, 0) < _COOL_MEMORY
    if clocks.reasons(gpu) & (clocks.HW_THERMAL | (0 if is_cool else clocks.SW_THERMAL)):
        at = f" at {heat:.0f} °C" if heat else ""
        return fail(f"heat holds its clock down{clocks.told(gpu)}{at}", signals.CLOCK_EVENTS)
    is_judged = signals.CLOCK_EVENTS in values
    for signal in signals.THERMAL_TIMES:
        if is_judged and not values.get(signal):
            continue
        if (share := clocks.share_of_time(gpu, past, signal)) is not None:
            if share >= _MOST_OF_THE_TIME and not is_cool:
                return fail(f"heat held its clock down for {share:.0%} of the time", signal)
            is_judged = True
    return PASS if is_judged else UNKNOWN


def _remedy(runbook: Runbook, gpu: str) -> str:
    return remedies.for_hardware(
        "Check the cooling. A reset does not help.",
        f"Confirm it on the node: {remedies.query(runbook, gpu, 'TEMPERATURE,PERFORMANCE')}",
        "Check the node's fans or coolant flow, and its inlet temperature.",
        "If only this GPU is hot, ask your vendor to check its heat sink.",
    )


CHECK = Check(
    name="thermal-slowdown",
    severity=Severity.DEGRADED,
    when="heat holds the clocks down",
    fix="check the node's cooling",
    remedy=_remedy,
    needs=_NEEDS,
    uses=(
        GPU_TEMP,
        signals.MEMORY_TEMP,
        signals.SLOWDOWN_TEMP,
        signals.SM_CLOCK,
        signals.MAX_SM_CLOCK,
    ),
    evaluate=each_gpu(_judge),
    is_noisy=True,
    follows_load=True,
)
