"""Runs the checks on each sample of one node, and keeps their results."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import UNKNOWN, Check, Status, Verdict, Verdicts
from gpuvigil.core.checks.debounce import PASSING, Patience, Standing, Streak, debounced
from gpuvigil.core.checks.past import Baseline, CheckTimes, Past
from gpuvigil.core.checks.registry import CHECKS, SIGNALS, fields_of
from gpuvigil.core.checks.sample import NodeSample
from gpuvigil.core.model.agent_report import LONGEST_DETAIL
from gpuvigil.core.model.check_report import CheckReport, CheckResult, PartName, Severity, Traits
from gpuvigil.core.model.scrape import ENERGY, ENGINE_ACTIVE, GPU_UTIL, POWER, Values
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP
from gpuvigil.core.sharing import shared
from gpuvigil.core.text import clipped

_NO_VERDICT = (Status.UNKNOWN, Status.PARTIAL)
_VERSIONS = frozenset({signals.DRIVER_VERSION})
_VARYING = frozenset(
    (ENERGY, POWER, GPU_UTIL, ENGINE_ACTIVE, GPU_TEMP, signals.MEMORY_TEMP, signals.SM_CLOCK)
)
"""These change with each sample, so a change is no reason to run a check."""


class CheckMemory(Struct, omit_defaults=True):
    """What a tracker needs to go on in another process. It is stored."""

    past: Past
    standing: dict[str, dict[str, Standing]] = {}
    """By check, then by the key of each part."""
    gpus: tuple[str, ...] = ()
    """The UUIDs of the node's GPUs, also of those that do not answer now."""


class _Outcome(Struct, frozen=True):
    passed: tuple[str, ...] = ()
    is_judged: bool = False
    is_settled: bool = True
    """Another sample with the same signals would change nothing."""


class CheckTracker:
    """It runs for each node of each sweep, so a check runs again only if its verdict can change."""

    def __init__(
        self,
        times: CheckTimes,
        memory: CheckMemory | None = None,
        is_audit: bool = False,
        checks: Mapping[str, Check] = CHECKS,
    ) -> None:
        self.memory = memory or CheckMemory(Past(times))
        self.memory.past.times = times
        self.errors: dict[str, Exception] = {}
        """What each check that has a bug raised. Such a check is skipped."""
        self.read = frozenset[str]()
        """The signals in the last sample that some check reads."""
        self._checks = checks
        self._audit_samples = 0 if is_audit else None
        self._outcomes: dict[str, _Outcome] = {}
        self._verdicts: dict[str, Verdicts] = {}
        self._restless: Collection[str] = ()
        self._traits: dict[str, Traits] = {}
        self._new_traits: dict[str, tuple[Traits, Streak]] = {}
        self._shape: object = None
        self._phase: object = None
        self._kind = ""
        self.report = self._report()

    @property
    def baseline(self) -> Baseline:
        return self.memory.past.baseline

    def recall(self, check: str, gpu: str, verdict: Verdict) -> None:
        """Show a failure that was stored elsewhere, until the GPU passes or is replaced."""
        standing = Standing(PartName(gpu=gpu), verdict)
        self.memory.standing.setdefault(check, {}).setdefault(gpu, standing)
        self.memory.gpus = (*{*self.memory.gpus, gpu},)
        self.report = self._report()
        self.run_all_again()

    def run_all_again(self) -> None:
        """Call it after a change of the memory."""
        self._shape = None

    def note(self, sample: NodeSample, off: Collection[str] = ()) -> None:
        """Run the checks, except those that are `off`. `report` is replaced only if it changes."""
        past, parts = self.memory.past, sample.parts
        read = SIGNALS.intersection(chain.from_iterable([it.values for it in parts]))
        if sample.driver:
            read |= _VERSIONS
        changed, shape = self._changed(sample, read), (read, off, len(parts), *_shape_of(sample))
        if sample.is_repeat and not changed and shape == self._shape:
            return
        if self._audit_samples is not None:
            self._audit_samples += 1
        if past.is_from_another_boot(sample):
            self._note_reboot()
        was_reset, phase = past.begin(sample), (past.is_booting, past.links_train)
        if was_reset:
            self._restart_grace()
        if is_new := was_reset or shape != self._shape or phase != self._phase:
            self._shape, self._phase, self.read = (shared(read), *shape[1:]), phase, shared(read)
            self._note_parts(sample, off)
        due = self._due(changed, is_new, off)
        if is_new or changed:
            past.count(sample, changed.intersection(chain(*(it.counters for it in due))))
            merges = {name: how for it in due for name, how in it.remembers.items()}
            self._forget(past.learn(sample, merges))
        has_news = [self._run(check, sample) for check in due]
        past.end(sample)
        if is_new or any(has_news):
            self._restless = (*(name for name, it in self._outcomes.items() if not it.is_settled),)
            if (report := self._report()) != self.report:
                self.report = report

    def _changed(self, sample: NodeSample, read: frozenset[str]) -> set[str]:
        """Return the signals that have another value than in the last sample."""
        earlier, changed = self.memory.past.values, set[str]()
        names, all_of = _steady(read)
        for part in sample.parts if names else ():
            values, before = part.values, earlier.get(part.key, {})
            try:
                if all_of(values) == all_of(before):
                    continue
            except KeyError:
                pass
            changed.update(it for it in names if values.get(it) != before.get(it))
        return changed

    def _due(self, changed: set[str], is_new: bool, off: Collection[str]) -> list[Check]:
        return [
            check
            for name, check in self._checks.items()
            if name not in off
            and (
                is_new
                or check.follows_load
                or name in self._restless
                or (changed and not changed.isdisjoint(check.needs + check.uses))
            )
        ]

    def _note_reboot(self) -> None:
        """Streaks are measured on a clock that a reboot resets. Failures stay until a pass."""
        self._traits, self._new_traits = {}, {}
        self.memory.standing = {
            name: {key: Standing(it.part, it.shown) for key, it in of_check.items() if it.shown}
            for name, of_check in self.memory.standing.items()
        }

    def _restart_grace(self) -> None:
        for of_check in self.memory.standing.values():
            for key, it in of_check.items():
                if it.pending and it.pending[0].status is Status.STARTING:
                    of_check[key] = Standing(it.part, it.shown)

    def _note_parts(self, sample: NodeSample, off: Collection[str]) -> None:
        memory, present = self.memory, {gpu.key for gpu in sample.gpus}
        # If the count is the same, a GPU that is absent was replaced and not lost.
        replaced = {*memory.gpus} - present if sample.has_all_gpus else set()
        memory.gpus = (*sorted({*memory.gpus, *present} - replaced),)
        self._forget(replaced)
        memory.standing = {name: it for name, it in memory.standing.items() if name not in off}
        self._traits = {name: it for name, it in self._traits.items() if name not in off}
        self._outcomes, self._verdicts = {}, {}
        if sample.gpus:
            models = ", ".join(sorted({gpu.model for gpu in sample.gpus}))
            self._kind = clipped(f"{max(len(present), sample.expected)} x {models}", LONGEST_DETAIL)

    def _forget(self, keys: Collection[str]) -> None:
        if keys:
            self._traits = {}
            self.memory.standing = {
                name: {key: it for key, it in of_check.items() if key not in keys}
                for name, of_check in self.memory.standing.items()
            }

    def _run(self, check: Check, sample: NodeSample) -> bool:
        """Run one check. Return False if its outcome is certainly the same as before."""
        name, past = check.name, self.memory.past
        try:
            verdicts = check.evaluate(sample, past)
            traits = check.comparison.traits(sample, past) if check.comparison else {}
        except Exception as error:
            verdicts, traits, self.errors[name] = {}, {}, error
        if check.follows_load:
            if verdicts == self._verdicts.get(name) and name not in self.memory.standing:
                return False
            self._verdicts[name] = verdicts
        standing = self._debounce(check, verdicts, sample)
        traits_wait = self._debounce_traits(name, traits)
        statuses = {it.status for it in verdicts.values()} - {Status.UNSUPPORTED}
        lacks_gpus = not sample.has_all_gpus and bool(fields_of(*check.needs))
        waits = any(not it.shown for it in standing.values())
        is_plain = statuses.issubset(PASSING) and not any(it.signals for it in verdicts.values())
        outcome = _Outcome(
            tuple(sorted(k for k, it in verdicts.items() if _has_passed(it, standing.get(k)))),
            bool(statuses) and statuses.isdisjoint(_NO_VERDICT) and not (waits or lacks_gpus),
            not (standing or traits_wait) and (is_plain or self.read.isdisjoint(check.needs)),
        )
        # Most of a node's checks have the same outcome.
        self._outcomes[name] = next(
            (it for it in self._outcomes.values() if it == outcome), outcome
        )
        return True

    def _debounce(
        self, check: Check, verdicts: Verdicts, sample: NodeSample
    ) -> dict[str, Standing]:
        before, past = self.memory.standing.pop(check.name, {}), self.memory.past
        wrong = [key for key, it in verdicts.items() if it.evidence]
        if not (before or wrong):
            return {}
        parts, after = {part.key: part for part in sample.parts}, {}
        patience = Patience(sample.time, past.times.link_grace, check.is_noisy, self._audit_samples)
        for key in dict.fromkeys((*before, *wrong)):
            # Only a port can fail by its absence.
            standing = before.get(key) or Standing(PartName(past.baseline.ports.get(key, ""), key))
            if part := parts.get(key):
                standing = replace(standing, part=part.name)
            read = part.values if part else ()
            if new := debounced(standing, verdicts.get(key, UNKNOWN), read, patience):
                after[key] = new
        if after:
            self.memory.standing[check.name] = after
        return after

    def _debounce_traits(self, name: str, traits: Traits) -> bool:
        """Publish traits that have been the same several times. Return whether they still wait.

        A trait that cannot be read now keeps its last value.
        """
        known, now = self._traits.get(name, {}), self.memory.past.now
        pending, streak = self._new_traits.pop(name, (None, None))
        if (merged := known | traits) == known:
            return False
        streak = streak.longer() if streak and pending == merged else Streak(now)
        if streak.is_enough(now) or self._audit_samples is not None:
            self._traits = self._traits | {name: merged}
            return False
        self._new_traits[name] = merged, streak
        return True

    def _report(self) -> CheckReport:
        outcomes = self._outcomes.items()
        return CheckReport(
            tuple(self._results()),
            {name: it.passed for name, it in outcomes if it.passed},
            shared(tuple(name for name, it in outcomes if it.is_judged)),
            shared(self._kind),
            self._traits,
        )

    def _results(self) -> Iterable[CheckResult]:
        for name, check in self._checks.items():
            for it in self.memory.standing.get(name, {}).values():
                if it.shown:
                    yield result_of(check, it.part, it.shown)


def _has_passed(verdict: Verdict, standing: Standing | None) -> bool:
    """A note also ends a failure, unless it only says that the part is starting."""
    if standing is None:
        return verdict.status in PASSING
    return verdict.status is Status.NOTE and not standing.pending


def result_of(check: Check, part: PartName, verdict: Verdict) -> CheckResult:
    is_note = verdict.status is Status.NOTE
    return CheckResult(
        check.name,
        Severity.NOTE if is_note else check.severity,
        part,
        clipped(verdict.evidence, LONGEST_DETAIL),
        verdict.state,
        verdict.by_siblings,
    )


@lru_cache(maxsize=64)
def _steady(read: frozenset[str]) -> tuple[frozenset[str], Callable[[Values], object]]:
    """Return the signals that seldom change, and a fast way to get them all from a GPU."""
    names = read - _VARYING - _VERSIONS
    return names, itemgetter(*names or ("",))


def _shape_of(sample: NodeSample) -> tuple[object, ...]:
    ports = None if sample.ports is None else tuple(it.key for it in sample.ports)
    model = sample.gpus[0].model if sample.gpus else ""
    return sample.expected, model, sample.driver, sample.vbios, ports, sample.hidden_nics
