"""Finds memory that meets NVIDIA's terms for a return (RMA), or soon will."""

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

_MOST_ROWS, _MOST_PAGES, _NEAR = 512, 60, 0.9
_FLAGS = {
    signals.SRAM_EXCEEDED: "its uncorrectable SRAM errors are past NVIDIA's limit",
    signals.UNREPAIRABLE: "the driver says that its memory cannot be repaired",
    signals.FULL_BANKS: "a memory bank has no spare row left",
}
_NEEDS = (signals.REMAPPED_ROWS, *signals.RETIRED_PAGES, *_FLAGS)


def _judge(gpu: Part, _: NodeSample, __: Past) -> Verdict:
    values = gpu.values
    for signal, evidence in _FLAGS.items():
        if values.get(signal, 0) > 0:
            return fail(evidence, signal)
    if (rows := values.get(signals.REMAPPED_ROWS, 0)) >= _NEAR * _MOST_ROWS:
        evidence = f"{rows:.0f} rows were remapped for uncorrectable errors"
        return fail(f"{evidence}; NVIDIA's limit is {_MOST_ROWS}", signals.REMAPPED_ROWS)
    retired = {it: values[it] for it in signals.RETIRED_PAGES if it in values}
    if (pages := sum(retired.values())) >= _NEAR * _MOST_PAGES:
        return fail(f"{pages:.0f} pages are retired; NVIDIA's limit is {_MOST_PAGES}", *retired)
    return UNKNOWN if values.keys().isdisjoint(_NEEDS) else PASS


def _remedy(runbook: Runbook, gpu: str) -> str:
    sections = "ECC,ROW_REMAPPER,PAGE_RETIREMENT"
    return remedies.for_hardware(
        "Plan to replace the GPU. A reset or a reboot does not help.",
        f"Get the counts on the node: {remedies.query(runbook, gpu, sections)}",
        "Send that output to your vendor.",
    )


CHECK = Check(
    name="memory-worn",
    severity=Severity.DEGRADED,
    when="NVIDIA's own terms for a return are met or near",
    fix="plan to replace the GPU",
    remedy=_remedy,
    needs=_NEEDS,
    evaluate=each_gpu(_judge),
)
