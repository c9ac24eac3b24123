"""Reads `dcgmi diag -j` of DCGM 3 and 4, and tells a hardware failure from a setting."""

import re
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.gpu_tests.cuda_errors import names_a_failure
from gpuvigil.core.gpu_tests.result import Outcome, Result, unfinished
from gpuvigil.core.text import clipped

TOOL = "dcgmi"

# These numbers are from dcgm_errors.h.
_SLOW_IDS = frozenset({10, 12, 30, 31, 40, 41, 42, 43, 45, 46, 50, 62, 63, 110})
_FAILURE_IDS = frozenset({95, 108, 112})
_UNREADABLE_POWER, _NVLINK_DOWN = 11, 14
_CONFIG_SEVERITY = 5
_SOFTWARE_CATEGORIES = frozenset({3, 4, 6, 7, 8, 16})
# Before DCGM 3.3, a warning is only text.
_HARDWARE = re.compile(r"retire|remap|inforom|double.bit|uncorrectable|fabric ?manager", re.I)
_SETTING = re.compile(
    r"persistence|is_allowed|disabled|not supported|permission|out of memory|allocat|"
    r"cannot be opened|graphics process|enforced power limit",
    re.I,
)
_SLOW = re.compile(r"bandwidth|latency|generation|width|throttl|thermal|stress level", re.I)
_ONLY_SOFTWARE = "this checks the software, and puts no load on the GPU"


class _Warning(Struct, frozen=True):
    warning: str = ""
    warnings: str = ""
    """DCGM 3.3.9 has this key in its Deployment tests."""
    error_id: int | None = None
    error_category: int | None = None
    error_severity: int | None = None

    @property
    def text(self) -> str:
        return " ".join((self.warning or self.warnings).split())


class _Result(Struct):
    status: str = ""
    gpu_ids: str | int = ""
    gpu_id: str | int = ""
    entity_id: int | None = None
    entity_group: str = "GPU"
    warnings: str | list[_Warning | str] | None = None
    info: str | list[str] | None = None

    @property
    def gpus(self) -> Sequence[str | None]:
        ids = f"{self.gpu_ids} {self.gpu_id} {self.entity_id}" if self.entity_group == "GPU" else ""
        return re.findall(r"\d+", ids) or [None]

    @property
    def all_warnings(self) -> list[_Warning]:
        given = [self.warnings] if isinstance(self.warnings, str) else self.warnings or ()
        return [_Warning(it) if isinstance(it, str) else it for it in given if it]


class _Test(Struct):
    name: str
    results: list[_Result] = []
    test_summary: _Result | None = None


class _Category(Struct):
    category: str = ""
    tests: list[_Test] = []


class _Run(Struct):
    test_categories: list[_Category] = []
    runtime_error: str = ""


def read_dcgmi(document: object, node: str) -> Iterator[Result]:
    """`document` is the value of the root key. Raises msgspec.ValidationError."""
    run = msgspec.convert(document, _Run, strict=False)
    software, hardware = list[Result](), list[Result]()
    for category in run.test_categories:
        is_software = category.category == "Deployment"
        for test in category.tests:
            (software if is_software else hardware).extend(_results(test, node, is_software))
    if run.runtime_error or not (software or hardware):
        yield unfinished(TOOL, node, clipped(run.runtime_error, 400) or "it has no test results")
    ran = {it.gpu for it in hardware if it.outcome is not Outcome.SKIPPED}
    for it in software:
        is_tested = None in ran or it.gpu in ran or (it.gpu is None and ran)
        if it.outcome is Outcome.PASSED and hardware and not is_tested:
            why = "the software passed, but every test of the hardware was skipped"
            it = replace(it, outcome=Outcome.SKIPPED, evidence=why, is_unfinished=True)
        yield it
    yield from hardware


def _results(test: _Test, node: str, is_software: bool) -> Iterator[Result]:
    results, summary = [*test.results], test.test_summary or _Result()
    told = {it for result in results for it in result.all_warnings}
    # The summary repeats each GPU's warnings, and can have more.
    general = [it for it in summary.all_warnings if it not in told]
    has_failed = summary.status == "Fail" and all(it.status != "Fail" for it in results)
    if general or has_failed or (summary.status and not results):
        results.append(_Result(summary.status, warnings=[*general]))
    # DCGM reports each link of a card without an NVLink bridge as down.
    has_no_bridges = len(test.results) > 1 and all(
        any(it.error_id == _NVLINK_DOWN for it in result.all_warnings) for result in test.results
    )
    for result in results:
        if result.status == "Fail" and not result.all_warnings and general:
            result = replace(result, warnings=[*general])
        outcome, evidence = _judged(result, test.name, is_software, has_no_bridges)
        if result.entity_group != "GPU":
            evidence = f"{result.entity_group} {result.entity_id}: {evidence}"
        # The test broke off, for a reason that is neither the hardware nor a setting.
        is_open = (result.status, outcome, is_software) == ("Fail", Outcome.SKIPPED, False) and any(
            it.error_severity != _CONFIG_SEVERITY for it in result.all_warnings
        )
        for gpu in result.gpus:
            yield Result(f"{TOOL} {test.name}", node, gpu, outcome, clipped(evidence, 400), is_open)


def _judged(
    result: _Result, test: str, is_software: bool, has_no_bridges: bool
) -> tuple[Outcome, str]:
    status, warnings = result.status.lower(), result.all_warnings
    info = result.info if isinstance(result.info, str) else " ".join(result.info or ())
    if status == "pass" and not warnings:
        return Outcome.PASSED, _ONLY_SOFTWARE if is_software else info or "DCGM says Pass"
    if status not in ("pass", "fail", "warn"):
        why = "; ".join(it.text for it in warnings) or info
        hint = "" if is_software else f". Some GPUs need `-p {test}.is_allowed=true`"
        return (
            Outcome.SKIPPED,
            f"DCGM did not run it: {why}" if why else f"DCGM did not run it{hint}",
        )
    is_failure = status == "fail" and not is_software
    judged = [
        (_outcome(it, test if is_software else "", is_failure, has_no_bridges), it.text)
        for it in warnings or [_Warning()]
    ]
    worst = min((outcome for outcome, _ in judged), key=[*Outcome].index)
    said = "; ".join(text for outcome, text in judged if outcome is worst and text)
    said = said or f"DCGM says {result.status}, and gives no reason"
    return worst, f"no hardware failure is shown: {said}" if worst is Outcome.SKIPPED else said


def _outcome(warning: _Warning, subject: str, is_failure: bool, has_no_bridges: bool) -> Outcome:
    """`is_failure` says that a test of the hardware has the status Fail."""
    number, text = warning.error_id, warning.text
    if number in _FAILURE_IDS or names_a_failure(text):
        return Outcome.FAILED
    if number in _SLOW_IDS:
        return Outcome.SLOW
    if warning.error_severity is not None:
        is_setting = (
            warning.error_severity == _CONFIG_SEVERITY
            or warning.error_category in _SOFTWARE_CATEGORIES
            or number == _UNREADABLE_POWER
            or (number == _NVLINK_DOWN and has_no_bridges)
        )
        return Outcome.SKIPPED if is_setting else Outcome.FAILED
    if _HARDWARE.search(f"{subject} {text}"):
        return Outcome.FAILED
    if subject or _SETTING.search(text):
        return Outcome.SKIPPED
    if _SLOW.search(text):
        return Outcome.SLOW
    return Outcome.FAILED if is_failure else Outcome.SKIPPED
