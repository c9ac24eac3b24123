"""Finds a GPU that could not replace a bad row of its memory."""

from collections.abc import Mapping

from gpuvigil.core.checks.base import PASS, UNKNOWN, Check, Verdict, each_gpu, fail
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.model.scrape import ROW_REMAP_FAILURE
from gpuvigil.core.monitoring import remedies

EVIDENCE = "row remapping has failed"
FAILED = fail(EVIDENCE, ROW_REMAP_FAILURE)


def has_failed(values: Mapping[str, object]) -> bool | None:
    flag = values.get(ROW_REMAP_FAILURE)
    return flag > 0 if isinstance(flag, int | float) else None


def _judge(gpu: Part, _: NodeSample, __: Past) -> Verdict:
    if (failed := has_failed(gpu.values)) is None:
        return UNKNOWN
    return FAILED if failed else PASS


def _remedy(runbook: Runbook, gpu: str) -> str:
    return remedies.for_hardware(
        "The GPU must be replaced. No restart or reboot helps.",
        f"Confirm it on the node: {remedies.query(runbook, gpu, 'ROW_REMAPPER')}",
        "Send that output to your vendor.",
    )


CHECK = Check(
    name="memory-failed",
    severity=Severity.FAILED,
    when=EVIDENCE,
    fix="have the GPU replaced",
    remedy=_remedy,
    needs=(ROW_REMAP_FAILURE,),
    evaluate=each_gpu(_judge),
    code=Code.MEMORY_FAILED,
)
