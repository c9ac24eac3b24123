"""What a test or a tool's output gives: results, and speeds that still need a comparison."""

from collections.abc import Iterable

from gpuvigil.core.gpu_tests.collectives import Collective, judge_collectives
from gpuvigil.core.gpu_tests.copies import Copies, judge_copies
from gpuvigil.core.gpu_tests.result import Result

Reading = Result | Copies | Collective


def judged(readings: Iterable[Reading]) -> list[Result]:
    readings = list(readings)
    return [
        *(it for it in readings if isinstance(it, Result)),
        *judge_copies([it for it in readings if isinstance(it, Copies) and it.speeds]),
        *judge_collectives([it for it in readings if isinstance(it, Collective)]),
    ]
