"""What a check is, and the verdicts that it gives."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import PartName, Severity, Traits
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Runbook


class Status(StrEnum):
    PASS = "pass"
    PARTIAL = "partial"
    """Nothing is wrong with the few signals that there are. The check still counts as skipped."""
    NOTE = "note"
    FAIL = "fail"
    STARTING = "starting"
    """A note at first, and a failure if it outlasts the link grace."""
    UNKNOWN = "unknown"
    UNSUPPORTED = "unsupported"
    """The check does not apply to this part."""


class Verdict(Struct, frozen=True, omit_defaults=True):
    status: Status
    evidence: str = ""
    signals: tuple[str, ...] = ()
    """For a failure, the signals that show it. Only a pass that has read them all clears it.

    For a pass, the signals that are there but say nothing now.
    """
    state: str = ""
    by_siblings: bool = False


PASS, UNKNOWN, UNSUPPORTED = map(Verdict, (Status.PASS, Status.UNKNOWN, Status.UNSUPPORTED))

Verdicts = Mapping[str, Verdict]
"""By the key of each part."""
Evaluate = Callable[[NodeSample, Past], Verdicts]
Usual = Mapping[str, int | str]
"""The value of each trait that most like nodes share."""


class Comparison(Struct, frozen=True):
    """How a check compares a node with like nodes."""

    traits: Callable[[NodeSample, Past], Traits]
    compare: Callable[[Traits, Usual], Mapping[PartName, Verdict]]
    """Gives PASS for a part that is the same as on like nodes."""
    waits_for_upgrades: bool = False


class Check(Struct, frozen=True, kw_only=True):
    name: str
    severity: Severity
    """The default. The policy may change it."""
    when: str
    fix: str
    """The remedy in a few words."""
    remedy: Callable[[Runbook, str], str]
    """Gives all steps, for a GPU's UUID or "" for another part."""
    needs: tuple[str, ...]
    """The signals that it judges. It needs at least one of them."""
    uses: tuple[str, ...] = ()
    """Other signals, which rule out false alarms."""
    evaluate: Evaluate
    comparison: Comparison | None = None
    is_noisy: bool = False
    """One sample proves nothing, so a verdict counts only after several in a row."""
    follows_load: bool = False
    """Run it on every sample. Other checks that pass are not run again for a change of load."""
    counters: tuple[str, ...] = ()
    """The signals whose growth it asks for."""
    remembers: Mapping[str, Callable[[int, int], int]] = {}
    """The signals whose best value is stored for each slot, and how two values are merged."""
    code: Code = Code.CHECK_FAILED
    """The finding for a `failed` result."""


def fail(evidence: str, *signals: str, state: object = "", by_siblings: bool = False) -> Verdict:
    return Verdict(Status.FAIL, evidence, signals, str(state), by_siblings)


def each_gpu(judge: Callable[[Part, NodeSample, Past], Verdict]) -> Evaluate:
    return lambda node, past: {gpu.key: judge(gpu, node, past) for gpu in node.gpus}


def most_have(values: Sequence[float], above: float) -> float | None:
    """Return the highest value that more than half of these reach, if it is above `above`."""
    middle = sorted(values)[(len(values) - 1) // 2] if values else above
    return middle if middle > above else None


def siblings_have(count: int, of: int, what: str) -> str:
    if of == 1:
        return f"its sibling has {what}"
    if count == of:
        return f"its {of} siblings have {what}"
    return f"{count} of its {of} siblings have {what}"
