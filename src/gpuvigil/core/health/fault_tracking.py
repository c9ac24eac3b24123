"""The faults that a watch follows on one node, from the first word of each to its proof."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.health.recovery import Present, gravity, is_sound, proof_of
from gpuvigil.core.model.agent_report import Fault, Unknown, Witness

FROM_A_PAGE = "page/"


class Case(Struct, frozen=True):
    fault: Fault
    trusted: bool
    heard_at: float
    sound_since: float | None = None
    """Set while the GPU is sound after a proof."""
    sound_until: float = 0.0
    """When it was last seen so. Silence leaves this as it is."""
    waived: bool = False
    recalled: bool = False
    """Only the ledger has told of it."""
    looked_at: bool = True
    """False from its recall until the next look at its node."""

    @property
    def may_be_over(self) -> bool:
        """A ledger that was restored from an older copy holds faults that ended long ago."""
        is_old = self.recalled and (not self.looked_at or bool(self.fault.proof))
        return is_old or self.sound_since is not None

    def is_over(self, hold: float) -> bool:
        return self.sound_since is not None and self.sound_until - self.sound_since >= hold


Cases = Mapping[str, Case]
"""By the fault's place."""


class Doubt(Struct, frozen=True):
    """A reason why the agent may have missed a fault. `release` accepts one that has an id."""

    unknown: Unknown
    heard_at: float
    waived: bool = False


class Account(Struct, frozen=True):
    """What one source says of a node just now."""

    faults: tuple[Fault, ...]
    present: Present
    trusted: bool
    by_agent: bool = True

    def speaks_to(self, case: Case) -> bool:
        knows = self.by_agent or case.fault.id.startswith(FROM_A_PAGE)
        return knows and (self.trusted or not case.trusted)


def agents_account(witness: Witness) -> Account:
    report = witness.report
    present = Present(report.gpus, report.boot, report.driver.load)
    return Account(report.faults, present, witness.trusted)


def followed(cases: Cases, account: Account, closed: Collection[str], now: float) -> Cases:
    """A fault that is no longer told of is not over: its agent may only have been restarted."""
    standing = {it.place: it for it in account.faults if not it.over and it.id not in closed}
    result = {}
    for place in {**cases, **standing}:
        case, fault = cases.get(place), standing.get(place)
        if case and not account.speaks_to(case):
            result[place] = replace(case, sound_since=None)
        elif fault:
            result[place] = _with_fault(case, fault, account, now)
        elif case and not case.waived:
            result[place] = _with_proof(case, account, now)
    return {place: replace(case, looked_at=True) for place, case in result.items()}


def with_ledger(cases: Cases, held: Iterable[Fault], closed: Collection[str], now: float) -> Cases:
    remembered = {it.place: Case(it, True, now, recalled=True, looked_at=False) for it in held}

    def gives_way(case: Case, other: Case | None) -> bool:
        is_other = other is not None and other.fault.id != case.fault.id
        return bool(other and not case.trusted) or (case.recalled and is_other)

    still_open = {
        place: case
        for place, case in cases.items()
        if case.fault.id not in closed and not gives_way(case, remembered.get(place))
    }
    return remembered | still_open


def _with_fault(case: Case | None, fault: Fault, account: Account, now: float) -> Case:
    if case and case.fault.id == fault.id:
        # A page has no clock of its own, so it tells the same fault with ever new times.
        return replace(
            case,
            fault=replace(fault, time=case.fault.time),
            trusted=account.trusted,
            sound_since=None,
            sound_until=0.0,
            recalled=False,
        )
    if case and case.trusted and not case.waived and gravity(case.fault) > gravity(fault):
        graver = _with_proof(case, account, now)
        if not graver.fault.proof:
            return graver
    return Case(fault, account.trusted, now)


def _with_proof(case: Case, account: Account, now: float) -> Case:
    told = next((it for it in account.faults if it.id == case.fault.id), case.fault)
    proof = case.fault.proof or proof_of(told, account.present)
    since = now if case.sound_since is None else case.sound_since
    is_mended = proof and is_sound(case.fault, account.present)
    return replace(
        case,
        fault=replace(case.fault, proof=proof),
        sound_since=since if is_mended else None,
        sound_until=now if is_mended else case.sound_until,
    )
