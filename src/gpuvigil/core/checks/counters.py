"""Judges error counters by their growth. Several checks share it."""

from collections.abc import Iterable

from msgspec import Struct

from gpuvigil.core.checks.base import PASS, UNKNOWN, Status, Verdict, fail
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import Part

_NEVER = float("inf")


class Limit(Struct, frozen=True):
    """How much growth of a counter is too much."""

    signal: str
    what: str
    in_window: float = _NEVER
    per_minute: float = _NEVER
    sticks_at: float = _NEVER
    """The counter's maximum. Once there, it says nothing."""


def judge_growth(part: Part, past: Past, limits: Iterable[Limit]) -> Verdict:
    too_much, stuck, is_judged = {}, [], False
    for limit in limits:
        if (growth := past.growth(part, limit.signal)) is None:
            continue
        if growth.total >= limit.in_window or growth.per_minute >= limit.per_minute:
            too_much[limit.signal] = f"{limit.what} rose by {max(growth.total, 1):,.0f}"
        elif part.values[limit.signal] == limit.sticks_at:
            stuck.append(limit.signal)
        else:
            is_judged = True
    if too_much:
        rises = ", ".join(dict.fromkeys(too_much.values()))
        return fail(f"{rises} in the last {past.window}", *too_much)
    if not is_judged:
        return UNKNOWN
    return Verdict(Status.PASS, signals=tuple(stuck)) if stuck else PASS
