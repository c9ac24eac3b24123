"""Finds a busy GPU that is much slower or hotter than its busy siblings."""

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNSUPPORTED,
    Check,
    Verdict,
    Verdicts,
    fail,
)
from gpuvigil.core.checks.gpu import clocks
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.model.scrape import ENGINE_ACTIVE, GPU_UTIL, POWER
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP

_BUSY = 80
_LEAST_SIBLINGS = 2
_SLOW = 0.75
# In an air-cooled node, the back row of GPUs is up to 15 °C hotter than the front row.
_HOT = 20
_MORE_POWER = 1.1


def _evaluate(node: NodeSample, _: Past) -> Verdicts:
    by_model: dict[str, list[Part]] = {}
    for gpu in node.gpus:
        if not gpu.is_mig and gpu.values.get(signals.SM_CLOCK) and (clocks.load(gpu) or 0) >= _BUSY:
            by_model.setdefault(gpu.model, []).append(gpu)
    verdicts: dict[str, Verdict] = {}
    for busy in by_model.values():
        if len(busy) > _LEAST_SIBLINGS:
            speeds = [gpu.values[signals.SM_CLOCK] for gpu in busy]
            heats = [gpu.values.get(GPU_TEMP, 0) for gpu in busy]
            are_alike = min(speeds) > _SLOW * max(speeds) and max(heats) - min(heats) < _HOT
            verdicts |= {it.key: PASS if are_alike else _judge(it, busy) for it in busy}
    return verdicts


def _judge(gpu: Part, busy: list[Part]) -> Verdict:
    siblings = [it for it in busy if it is not gpu]

    def usual(signal: str) -> float:
        found = sorted(it.values[signal] for it in siblings if signal in it.values)
        return found[len(found) // 2] if found else gpu.values.get(signal, 0)

    clock, heat = gpu.values[signals.SM_CLOCK], gpu.values.get(GPU_TEMP, 0)
    is_slow, is_hot = clock <= _SLOW * usual(signals.SM_CLOCK), heat >= usual(GPU_TEMP) + _HOT
    if not (is_slow or is_hot):
        return PASS
    # Utilisation only says that a kernel runs. A GPU that draws more power has heavier work.
    if gpu.values.get(POWER, 0) > _MORE_POWER * usual(POWER):
        return UNSUPPORTED
    if is_hot:
        evidence = f"it is at {heat:.0f} °C; its busy siblings are at {usual(GPU_TEMP):.0f} °C"
        return fail(evidence, GPU_TEMP)
    is_limited = gpu.values.get(signals.POWER_LIMIT, 0) < usual(signals.POWER_LIMIT)
    if is_limited or any(_limits(gpu) & ~_limits(it) for it in siblings):
        return UNSUPPORTED
    others = f"its busy siblings run at {usual(signals.SM_CLOCK):.0f} MHz"
    return fail(f"it runs at {clock:.0f} MHz; {others}", signals.SM_CLOCK)


def _limits(gpu: Part) -> int:
    return clocks.reasons(gpu) & (clocks.POWER_CAP | clocks.SET_BY_USER)


def _remedy(runbook: Runbook, gpu: str) -> str:
    return remedies.for_hardware(
        "One slow GPU slows down every job that waits for it.",
        "See what limits it: " + remedies.query(runbook, gpu, "PERFORMANCE,CLOCK,POWER"),
        "If its power limit or its clock is set lower than on the other GPUs, correct that.",
        "If not, ask your vendor to check the GPU and its cooling.",
    )


CHECK = Check(
    name="slow-gpu",
    severity=Severity.DEGRADED,
    when="under the same load, one GPU is much slower or hotter than its siblings",
    fix="check the GPU's limits and its cooling",
    remedy=_remedy,
    needs=(signals.SM_CLOCK,),
    uses=(GPU_UTIL, GPU_TEMP, POWER, signals.POWER_LIMIT, signals.CLOCK_EVENTS, ENGINE_ACTIVE),
    evaluate=_evaluate,
    is_noisy=True,
    follows_load=True,
)
