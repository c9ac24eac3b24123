"""Combines the checks of one node: its agent's, those on its page, and like nodes."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks.base import Status
from gpuvigil.core.checks.judgement import CheckFinding, Judgement
from gpuvigil.core.checks.like_nodes import Norms
from gpuvigil.core.checks.page_sample import page_sample
from gpuvigil.core.checks.past import Baseline, CheckTimes
from gpuvigil.core.checks.registry import CHECKS, fields_of
from gpuvigil.core.checks.tracker import CheckTracker, result_of
from gpuvigil.core.health.fault_names import release_command
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.model.check_report import CheckReport, CheckResult, PartName, Severity, like_key
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.scrape_state import ScrapeState
from gpuvigil.core.sharing import shared

_NOTHING = CheckReport()
_WHOLE_NODE = like_key(PartName())
_NO_IDS = frozenset[str]()
_MOST_ACCEPTED = 64
_UNKNOWN_CHECK = "This check is from a newer gpuvigil. Upgrade this one to see its remedy."
_HAVE_FIELDS = [name for name, check in CHECKS.items() if fields_of(*check.needs)]


class CheckRules(Struct, frozen=True):
    """What the policy and the settings say about checks."""

    severities: Mapping[str, Severity] = {}
    off: frozenset[str] = frozenset()
    not_failed: frozenset[str] = frozenset()
    flags: tuple[str, ...] = ()
    """The flags that make `gpuvigil release` find the watch's ledger."""


def check_rules(changed: Mapping[str, Severity], flags: tuple[str, ...] = ()) -> CheckRules:
    severities = {name: changed.get(name, check.severity) for name, check in CHECKS.items()}
    return CheckRules(
        severities,
        frozenset(name for name, it in severities.items() if it is Severity.OFF),
        frozenset(name for name, it in severities.items() if it is not Severity.FAILED),
        flags,
    )


class NodeChecks:
    """The agent's checks come first. The page adds what the agent has not judged."""

    def __init__(self, times: CheckTimes, is_audit: bool = False) -> None:
        self.page = CheckTracker(times, is_audit=is_audit)
        self.judgement = Judgement()
        self.seen_at: dict[str, float] = {}
        """When each result that a `release` can accept was first seen, by id."""
        self.has_recalled = False
        self._times, self._is_audit = times, is_audit
        self._told: CheckReport | None = None
        self._has_agent = self._agent_answers = self._page_is_current = False
        self._page_is_stock = False
        self._on_the_page: tuple[CheckResult, ...] = ()
        self._sampled_at, self._outages = float("-inf"), 0
        self._unlike: dict[str, list[CheckResult]] = {}
        self._accepted = self._accepting = _NO_IDS
        """Accepted by a `release`, and not in the ledger yet."""
        self._judged_from: tuple[object, ...] = ()

    @property
    def own(self) -> CheckReport:
        """The report that is compared with like nodes."""
        return self._told or self.page.report

    def kept(self, told: CheckReport) -> CheckReport:
        """Return an equal report that takes less memory. Most checks pass on the same parts."""
        if self._told and told == self._told:
            return self._told
        passed = {shared(name): shared(parts) for name, parts in told.passed.items()}
        return replace(told, passed=passed, judged=shared(told.judged))

    def note_agent_answer(self, answer: ReceivedReport | AgentUnreachable | None) -> None:
        """Results stay while the agent is unreachable, but nothing passes."""
        self._has_agent, self._agent_answers = bool(answer), isinstance(answer, ReceivedReport)
        if not isinstance(answer, AgentUnreachable):
            told = answer.report.checks if answer else None
            self._told = self._told if told == self._told else told

    def note_page(
        self, node: Node, scrapes: ScrapeState, frozen_after: float, rules: CheckRules
    ) -> None:
        self._has_agent = bool(self._has_agent or node.agent or scrapes.by_agent)
        self._page_is_stock, rows = not scrapes.by_agent, scrapes.agent_rows
        self._on_the_page = rows.checks if rows and not self._agent_answers else ()
        is_needed = len(rules.off) < len(CHECKS) and not (scrapes.by_agent and self._told)
        if not is_needed or scrapes.has_several_exporters:
            self.forget_page()
        sample = None
        if node.source and is_needed:
            sample = page_sample(node, scrapes, frozen_after, self._sampled_at, self._outages)
        if sample:
            self.page.note(sample, rules.off)
            self._sampled_at = sample.time
        self._outages += self._page_is_current and not sample
        self._page_is_current = sample is not None

    def forget_page(self) -> None:
        if self.page.memory.gpus:
            self.page = CheckTracker(self._times, is_audit=self._is_audit)

    def recall(self, baseline: Baseline) -> None:
        """Add what an earlier watch saw to what this one has seen."""
        own = self.page.baseline
        if own.model in ("", baseline.model):
            merges = {name: how for it in CHECKS.values() for name, how in it.remembers.items()}
            for signal in baseline.best.keys() & merges.keys():
                best = own.best.setdefault(signal, {})
                for slot, value in baseline.best[signal].items():
                    best[slot] = merges[signal](best.get(slot, 0), value)
            own.model = baseline.model
            self.page.run_all_again()

    def adopt(self, accepted: Iterable[str]) -> None:
        """Note the results that the ledger has as accepted."""
        if (ids := frozenset(accepted)) != self._accepted:
            self._accepted, self._accepting = ids, self._accepting - ids

    def acknowledge(self, seen_until: float) -> None:
        """Accept the results that were there before a `release`."""
        self._accepting |= {key for key, time in self.seen_at.items() if time <= seen_until}
        self._accepting -= self._accepted

    @property
    def has_accepted(self) -> bool:
        return bool(self._accepted or self._accepting)

    @property
    def accepted(self) -> tuple[str, ...]:
        """What the ledger should have as accepted. A pass ends that, so the next failure counts."""
        ids = sorted(self._accepted | self._accepting)
        return tuple(it for it in ids if not self.judgement.has_ended(it))[:_MOST_ACCEPTED]

    def judge(self, node: Node, rules: CheckRules, norms: Norms, now: float) -> Judgement:
        sources = self._told, self.page.report, self._on_the_page, self._accepted, self._accepting
        states = self._agent_answers, self._has_agent, self._page_is_current, self.has_recalled
        judged_from = (*sources, *states, rules, norms)
        # A remedy also depends on the node, so only an empty judgement is used again.
        if self.judgement.found or judged_from != self._judged_from:
            self._judged_from, self.judgement = judged_from, self._judge(node, rules, norms, now)
            if self._accepting:
                self._accepting = self._accepting.intersection(self.accepted)
        return self.judgement

    def _judge(self, node: Node, rules: CheckRules, norms: Norms, now: float) -> Judgement:
        page = self.page.report if self._page_is_current else _NOTHING
        current = (self._told if self._agent_answers else _NOTHING) if self._told else page
        assert current
        own, same, compared = self._with_like_nodes(norms)
        passed = _passed(current, own, same)
        if not (self._told or self.has_recalled):
            # Without the stored links, a link that is still down looks like one that never was up.
            passed = {name: it for name, it in passed.items() if not CHECKS[name].remembers}
        may_quarantine = bool(self._told) or not self._has_agent
        results = {(it.check, it.part.key): (it, may_quarantine) for it in own}
        for it in (*(self.page.report.results if self._told else ()), *self._on_the_page):
            if it.part.key not in passed.get(it.check, ()):
                results.setdefault((it.check, it.part.key), (it, False))

        accepted, before, self.seen_at = self._accepted | self._accepting, self.seen_at, {}
        found = []
        for result, is_own in results.values():
            severity, check = _severity(result, rules), CHECKS.get(result.check)
            is_remembered = bool(check and check.remembers)
            if is_remembered or (severity is Severity.FAILED and _has_own_fault(result)):
                self.seen_at[result.id] = before.get(result.id, now)
            is_released = result.id in accepted and result.id in self.seen_at
            if severity is not Severity.OFF and not (is_released and is_remembered):
                found.append(_finding(result, severity, is_own, is_released, node, rules))

        judged = {*current.judged, *page.judged, *rules.off, *(it.check for it in found)}
        # A check of the whole node that only compares has no verdict of its own.
        judged |= {name for name in compared if _WHOLE_NODE in passed.get(name, ())}
        skipped = tuple(name for name in CHECKS if name not in judged)
        is_stock = self._page_is_current and self._page_is_stock and not self._told
        lacking = tuple(filter(self._lacks_fields, skipped)) if is_stock else ()
        passed = passed if may_quarantine else {}
        return Judgement(
            tuple(found),
            shared(skipped),
            shared(lacking),
            passed,
            rules.not_failed,
            accepted or _NO_IDS,
        )

    def _with_like_nodes(
        self, norms: Norms
    ) -> tuple[list[CheckResult], dict[str, list[PartName]], list[str]]:
        """Return the results, the parts that are the same as on like nodes, and what was compared.

        A result from like nodes stays while there are too few of them.
        """
        own, same, compared = self.own, dict[str, list[PartName]](), []
        for name, traits in own.traits.items():
            check, norm = CHECKS.get(name), norms.get(name)
            if not (check and check.comparison and norm):
                continue
            verdicts = check.comparison.compare(traits, norm.usual).items()
            same[name] = [part for part, it in verdicts if it.status is Status.PASS]
            if norm.can_judge or check.comparison.waits_for_upgrades:
                failed = (it for it in verdicts if norm.can_judge and it[1].status is Status.FAIL)
                read = {it.part.label for it in traits.values()}
                self._unlike[name] = [
                    *(replace(result_of(check, *it), by_like_nodes=True) for it in failed),
                    *(
                        it
                        for it in self._unlike.get(name, ())
                        if it.part.gpu and it.part.label not in read
                    ),
                ]
            if norm.can_judge:
                compared.append(name)
        results = [it for it in own.results if not _is_built_so(it, own, norms)]
        # Ports are renamed when one is lost, so like nodes could blame another port for it.
        taken = {(it.check, it.part.gpu) for it in results}
        for name, unlike in self._unlike.items():
            labels = {part.label for part in same.get(name, ())}
            results += (
                it
                for it in unlike
                if (name, it.part.gpu) not in taken and it.part.label not in labels
            )
        return results, same, compared

    def _lacks_fields(self, name: str) -> bool:
        return name in _HAVE_FIELDS and self.page.read.isdisjoint(CHECKS[name].needs)


def _is_built_so(result: CheckResult, own: CheckReport, norms: Norms) -> bool:
    """Whether enough other nodes have the same difference between siblings."""
    check, norm = CHECKS.get(result.check), norms.get(result.check)
    if not (result.by_siblings and check and check.comparison and norm):
        return False
    verdicts = check.comparison.compare(own.traits.get(result.check, {}), norm.shared)
    return result.part in verdicts and verdicts[result.part].status is Status.PASS


def _is_overruled(result: CheckResult, same: Mapping[str, list[PartName]]) -> bool:
    return result.by_siblings and result.part in same.get(result.check, ())


def _passed(
    current: CheckReport, results: Iterable[CheckResult], same: Mapping[str, list[PartName]]
) -> Mapping[str, tuple[str, ...]]:
    passed = dict(current.passed)
    for check, parts in same.items() if current is not _NOTHING else ():
        overruled = (
            it.part.key for it in current.results if it.check == check and _is_overruled(it, same)
        )
        passed[check] = (*passed.get(check, ()), *overruled, *map(like_key, parts))
    for it in (it for it in results if it.severity != Severity.NOTE or it.by_like_nodes):
        keys = it.part.key, like_key(it.part)
        passed[it.check] = tuple(key for key in passed.get(it.check, ()) if key not in keys)
    return passed


def _has_own_fault(result: CheckResult) -> bool:
    """Whether its fault is a `check-failed`. Other faults are released by their own ids."""
    return not result.has_fault and CHECKS[result.check].code is Code.CHECK_FAILED


def _severity(result: CheckResult, rules: CheckRules) -> Severity:
    """An unknown check or severity is shown, but never `failed`."""
    if (severity := rules.severities.get(result.check)) is None:
        return Severity.NOTE if result.severity == Severity.NOTE else Severity.DEGRADED
    is_only_a_note = result.severity != CHECKS[result.check].severity
    return Severity.NOTE if is_only_a_note and severity is not Severity.OFF else severity


def _finding(
    result: CheckResult,
    severity: Severity,
    is_own: bool,
    is_released: bool,
    node: Node,
    rules: CheckRules,
) -> CheckFinding:
    part, check = result.part, CHECKS.get(result.check)
    remedy = check.remedy(node.runbook, part.gpu) if check else _UNKNOWN_CHECK
    if check and check.remembers:
        release = release_command(node.name, None, rules.flags)
        remedy = remedies.with_step(remedy, f"If the change is intended, run `{release}`")
    pci = part.slot if ":" in part.slot else ""
    return CheckFinding(
        result,
        Severity.NOTE if is_released else severity,
        f"{part.label}: {result.evidence}" if part.label and not part.gpu else result.evidence,
        remedy,
        node.name_gpu(part.label or None, part.gpu, pci) if part.gpu else None,
        is_own and severity is Severity.FAILED and not (is_released or result.has_fault),
        is_released,
    )
