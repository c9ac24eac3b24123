"""The result of one test of a GPU or a node, and the verdict on a run."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct


class Outcome(StrEnum):
    FAILED = "failed"
    SLOW = "slow"
    SKIPPED = "skipped"
    PASSED = "passed"


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Result(Struct, frozen=True):
    test: str
    node: str
    gpu: str | None
    """A UUID, else the tool's index. None for the whole node."""
    outcome: Outcome
    evidence: str
    is_unfinished: bool = False
    """It was skipped because it broke off, so the run cannot pass."""


def unfinished(test: str, node: str, evidence: str, gpu: str | None = None) -> Result:
    return Result(test, node, gpu, Outcome.SKIPPED, evidence, is_unfinished=True)


def verdict_of(results: Sequence[Result], require_all: bool = False) -> Verdict:
    outcomes = {it.outcome for it in results}
    if outcomes & {Outcome.FAILED, Outcome.SLOW}:
        return Verdict.FAILED
    is_open = any(it.is_unfinished for it in results) or (
        require_all and Outcome.SKIPPED in outcomes
    )
    return Verdict.PASSED if Outcome.PASSED in outcomes and not is_open else Verdict.UNKNOWN
