"""Decides when a check's verdict on a part counts, and when it ends."""

from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks.base import Status, Verdict
from gpuvigil.core.model.check_report import PartName

_SAMPLES = 3
# Slurm runs its health check only every few minutes.
_LONG_ENOUGH_FOR_TWO = 60.0
PASSING = (Status.PASS, Status.PARTIAL)


class Streak(Struct, frozen=True):
    """How often and since when the same thing has been seen."""

    since: float
    samples: int = 1

    def longer(self) -> "Streak":
        return Streak(self.since, self.samples + 1)

    def is_enough(self, now: float) -> bool:
        is_long = self.samples > 1 and now - self.since >= _LONG_ENOUGH_FOR_TWO
        return is_long or self.samples >= _SAMPLES


class Standing(Struct, frozen=True, omit_defaults=True):
    """A part that a check finds wrong, or has begun to."""

    part: PartName
    shown: Verdict | None = None
    pending: tuple[Verdict, Streak] | None = None


class Patience(Struct, frozen=True):
    now: float
    grace: float
    is_needed: bool
    """False if one sample is proof."""
    audit_samples: int | None
    """An audit has only these few samples. It believes what all of them show."""


def debounced(
    standing: Standing, verdict: Verdict, read: Container[str], patience: Patience
) -> Standing | None:
    """Apply a verdict. `read` has the part's signals. Return None if nothing is wrong."""
    shown, now = standing.shown, patience.now
    if verdict.status in PASSING:
        shows_it = shown and all(it in read and it not in verdict.signals for it in shown.signals)
        verdict = Verdict(Status.PASS if shows_it else Status.UNKNOWN)
    if verdict.status in (Status.UNKNOWN, Status.UNSUPPORTED):
        return Standing(standing.part, shown) if shown else None
    if shown and _kind(shown) == _kind(verdict):
        signals = tuple(dict.fromkeys((*shown.signals, *verdict.signals)))
        return Standing(standing.part, replace(verdict, signals=signals))

    is_again = standing.pending and _kind(standing.pending[0]) == _kind(verdict)
    streak = standing.pending[1].longer() if standing.pending and is_again else Streak(now)
    if verdict.status is Status.STARTING:
        has_failed = shown is not None and shown.status is Status.FAIL
        is_late = has_failed or (streak.samples > 1 and now - streak.since >= patience.grace)
        shown = replace(verdict, status=Status.FAIL if is_late else Status.NOTE)
        return Standing(standing.part, shown, (verdict, streak))
    is_pass, audit_samples = verdict.status is Status.PASS, patience.audit_samples
    is_all = audit_samples is not None and (is_pass or streak.samples >= audit_samples)
    if patience.is_needed and not (is_all or streak.is_enough(now)):
        return Standing(standing.part, shown, (verdict, streak))
    return None if is_pass else Standing(standing.part, verdict)


def _kind(verdict: Verdict) -> tuple[Status, str]:
    return verdict.status, verdict.state
