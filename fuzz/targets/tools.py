"""The saved output of dcgmi, nccl-tests and nvbandwidth."""

from contextlib import suppress

from fuzz.target import received, target
from gpuvigil.core.gpu_tests.readings import judged
from gpuvigil.core.gpu_tests.result import verdict_of
from gpuvigil.formats.test_tools.saved import read_saved
from gpuvigil.formats.text import UnreadableError
from gpuvigil.report.gpu_tests import results_table
from tests.support.tool_output import dcgmi, gpu_result, matrix, nccl, nvbandwidth, warning


def _check(data):
    """Each result has its evidence, and a good file beside it hides no failure."""
    with suppress(UnreadableError):
        readings = read_saved(received(data), "a")
        results = judged(readings)
        assert all(it.evidence for it in results)
        assert "\x1b" not in results_table(results, verdict_of(results))
        if any(it.outcome == "failed" for it in results):
            assert verdict_of(judged([*readings, *read_saved(nccl("b"), "b")])) == "failed"
        return results


dcgmi_output = target(
    dcgmi(software=[gpu_result(0)], memory=[gpu_result(0, "Fail", warning(58, 2, 10))]),
    dcgmi("DCGM GPU Diagnostic", PCIe=[{"gpu_ids": "0,1", "status": "Warn", "warnings": "width"}]),
)(_check)
nccl_output = target(
    nccl("a", top=26) + nccl("b", speed=9, top=26),
    nccl("a", wrong="8", top=26).replace("\n", "\n 0: ") + "b: Test CUDA failure 'x'\n",
)(_check)
nvbandwidth_output = target(
    nvbandwidth(matrix(lambda a, b: 1 + 9 * a * b, 3)), nvbandwidth([["9.5", "1"]], as_json=True)
)(_check)
