"""Turns one node's scrapes into findings, and decides when to scrape it again."""

from collections.abc import Iterator, Mapping
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks.judgement import Judgement
from gpuvigil.core.model.agent_report import RECOVERY_ACTIONS
from gpuvigil.core.model.findings import ABOUT_THE_AGENT, Code, Finding, Kind
from gpuvigil.core.model.inventory import Node, SavedPage
from gpuvigil.core.model.scrape import ENERGY, LAST_XID
from gpuvigil.core.monitoring import agent_findings, remedies, symptoms, value_ranges
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.scrape_state import ConsecutiveFailures, GpuSeries, ScrapeState
from gpuvigil.core.text import counted, listed, natural_order, span

TRIES_BEFORE_GIVING_UP = 12


class Device(Struct, frozen=True, gc=False):
    """One GPU in a report. None means unknown."""

    uuid: str
    model: str | None
    index: str | None
    exported: bool | None
    fresh: bool | None
    scraped: bool | None = None


class Diagnosis(Struct, frozen=True):
    node: Node
    devices: tuple[Device, ...] = ()
    findings: tuple[Finding, ...] = ()
    seen: bool = True
    """False if we could not tell what the exporter serves."""
    watched: bool = False
    """Whether freshness was checked."""
    asked_prometheus: bool = False
    may_be_hung: bool = False
    """DCGM has stopped polling the driver, so only an agent or a person can check the GPUs."""
    checks: Judgement = Judgement()

    @property
    def problems(self) -> frozenset[Code]:
        return frozenset(it.code for it in self.findings if it.kind is not Kind.NOTE)

    @property
    def exporter_problems(self) -> frozenset[Code]:
        return self.problems - ABOUT_THE_AGENT

    def with_findings(self, *findings: Finding) -> "Diagnosis":
        return replace(self, findings=(*self.findings, *findings))


def diagnose(node: Node, scrapes: ScrapeState, detection: DetectionConfig) -> Diagnosis:
    """Return the node's findings so far. Anything not yet decided gives `undecided`, never ok."""
    node = scrapes.informed(node)
    if node.unavailable and not node.source:
        scrapes = ScrapeState(gpu_series=scrapes.gpu_series, agent_answer=scrapes.agent_answer)
    findings = [*node.findings, *_faults_on_the_page(node, scrapes)]
    no_metrics = scrapes.no_metrics
    no_metrics = (
        no_metrics if no_metrics and _is_proven(no_metrics, node, scrapes, detection) else None
    )
    if no_metrics:
        findings.append(_finding_of(no_metrics))
    elif scrapes.page:
        findings += _page_findings(node, scrapes, detection)
    if questions := _open_questions(node, scrapes, detection):
        findings.append(_undecided(questions, scrapes))
    if scrapes.by_agent and (received := scrapes.received):
        findings = [agent_findings.as_agents_symptom(it, received.report, node) for it in findings]

    if no_metrics or not scrapes.page:
        seen = not questions and all(
            it.kind is not Kind.SIGHT or it.code in ABOUT_THE_AGENT for it in findings
        )
        exported: Mapping[str, GpuSeries] = {}
    else:
        seen, exported = True, _exported(scrapes)
    devices = _devices(node, scrapes, detection, exported, seen)
    watched = not detection.quick and not isinstance(node.source, SavedPage)
    if scrapes.agent_answer:
        findings += agent_findings.notes(scrapes.agent_answer, node)
    may_be_hung = bool(scrapes.xid_only)
    return Diagnosis(node, devices, tuple(findings), seen, watched, may_be_hung=may_be_hung)


def next_scrape_time(
    node: Node, scrapes: ScrapeState, detection: DetectionConfig, now: float
) -> float | None:
    """Return when to scrape the node again. None if it is decided, or never will be."""
    node = scrapes.informed(node)
    if not _open_questions(node, scrapes, detection):
        return None
    if not scrapes.tries:
        return now
    elapsed = now - scrapes.began
    longest_wait = max(detection.frozen_after(node), detection.settle_time)
    if scrapes.tries >= TRIES_BEFORE_GIVING_UP and elapsed > 2 * longest_wait:
        return None

    # Scrape often at first, in case the exporter collects more often than expected.
    pause = min(max(elapsed, 1.0), detection.interval(node) / 4)
    due = [
        series.still_since + detection.frozen_after(node) for series in scrapes.gpu_series.values()
    ]
    for failures in filter(None, (scrapes.no_metrics, *scrapes.gpu_failures)):
        due.append(failures.since + detection.threshold(failures.symptom.code, node).seconds)
    return min([now + max(pause, 0.1), *(time for time in due if time > now)])


def _open_questions(node: Node, scrapes: ScrapeState, detection: DetectionConfig) -> list[str]:
    if node.source is None:
        return []
    if not scrapes.tries:
        return ["no answer yet"]
    if scrapes.no_metrics:
        is_proven = _is_proven(scrapes.no_metrics, node, scrapes, detection)
        return [] if is_proven else [scrapes.no_metrics.symptom.evidence]
    if scrapes.has_several_exporters:
        return []
    questions = [
        s.symptom.evidence
        for s in scrapes.gpu_failures
        if not _is_finding(s, node, scrapes, detection)
    ]
    if detection.watches(node):
        waiting = sum(
            not series.has_moved and series.still_for < detection.frozen_after(node)
            for series in _exported(scrapes).values()
        )
        if waiting:
            questions.append(f"no change yet on {counted(waiting, 'GPU')}")
    return sorted(questions)


def _undecided(questions: list[str], scrapes: ScrapeState) -> Finding:
    after = f" after {counted(scrapes.tries, 'look')}" if scrapes.tries else ""
    return Finding(
        Code.UNDECIDED,
        f"no result{after}: {listed(questions, 2)}",
        "Run the audit again and let it finish. If this finding stays, the exporter answers only "
        "some of the time: read its log.",
    )


def _is_proven(
    failures: ConsecutiveFailures, node: Node, scrapes: ScrapeState, detection: DetectionConfig
) -> bool:
    absent = failures.symptom.code in (Code.EXPORTER_EMPTY, Code.GPU_MISSING)
    received = scrapes.received if scrapes.by_agent and absent else None
    if received and agent_findings.explains_absence(received.report):
        return True
    return failures.outlasts(detection.threshold(failures.symptom.code, node))


def _is_finding(
    failures: ConsecutiveFailures, node: Node, scrapes: ScrapeState, detection: DetectionConfig
) -> bool:
    """Return whether a symptom is a finding now.

    A GPU that dies also loses fields, so for a missing field wait until other values change.
    """
    if failures.symptom.code is Code.FIELD_MISSING and detection.watches(node):
        series = scrapes.gpu_series[failures.symptom.gpu or ""]
        if series.still_since <= failures.first_ended and series.still_for < detection.frozen_after(
            node
        ):
            return False
    return _is_proven(failures, node, scrapes, detection)


def _finding_of(failures: ConsecutiveFailures) -> Finding:
    if failures.tries == 1:
        return failures.symptom
    return replace(failures.symptom, evidence=f"{failures.symptom.evidence} (on repeated tries)")


def _exported(scrapes: ScrapeState) -> dict[str, GpuSeries]:
    gpus = scrapes.page.gpus if scrapes.page else {}
    return {uuid: scrapes.gpu_series[uuid] for uuid, gpu in gpus.items() if gpu.values}


def _freshness(series: GpuSeries, node: Node, detection: DetectionConfig) -> bool | None:
    if not detection.watches(node):
        return None
    if series.still_for >= detection.frozen_after(node):
        return False if series.gpu.must_change else None
    return series.has_moved or None


def _devices(
    node: Node,
    scrapes: ScrapeState,
    detection: DetectionConfig,
    exported: Mapping[str, GpuSeries],
    seen: bool,
) -> tuple[Device, ...]:
    names = {known.uuid: (known.model, "") for known in node.known_gpus if known.uuid}
    names |= {
        uuid: (series.gpu.model, series.gpu.index) for uuid, series in scrapes.gpu_series.items()
    }
    names |= {uuid: (gpu.model, gpu.index) for uuid, gpu in scrapes.xid_only.items()}
    devices = []
    for uuid, (model, index) in names.items():
        if series := exported.get(uuid):
            links: tuple[bool | None, bool | None] = True, _freshness(series, node, detection)
        else:
            links = (False, False) if seen else (None, None)
        devices.append(Device(uuid, model or None, index or None, *links))
    return tuple(sorted(devices, key=lambda it: (natural_order(it.index or "~"), it.uuid)))


def _faults_on_the_page(node: Node, scrapes: ScrapeState) -> Iterator[Finding]:
    for uuid, series in scrapes.gpu_series.items():
        # An agent reports this itself, and names the XID.
        if series.needs_reset and not scrapes.by_agent:
            action = RECOVERY_ACTIONS[series.recovery or 0]
            remedy = (
                remedies.reboot(node.runbook, "Reboot the node.")
                if "reboot" in action
                else remedies.reset_gpu(node.runbook, uuid)
            )
            evidence = f"the driver asks for {action} for {node.title(series.gpu)}"
            yield Finding(Code.XID, evidence, remedy, uuid)


def _page_findings(
    node: Node, scrapes: ScrapeState, detection: DetectionConfig
) -> Iterator[Finding]:
    exported = _exported(scrapes)
    frozen = [
        series
        for series in exported.values()
        if _freshness(series, node, detection) is False
        and not value_ranges.has_only_zeros(series.gpu.values)
    ]
    yield from _frozen(frozen, len(exported), node, detection)

    stale = {series.gpu.uuid for series in frozen}
    for failures in scrapes.gpu_failures:
        # If the values are frozen, that also explains why they disagree.
        explained = failures.symptom.code is Code.VALUE_WRONG and failures.symptom.gpu in stale
        if _is_finding(failures, node, scrapes, detection) and not explained:
            yield _finding_of(failures)

    if scrapes.has_several_exporters:
        yield Finding(
            Code.SAMPLED_ONLY,
            "each answer had different GPUs: this address is a Service or a load balancer",
            "Give each exporter's own address. An answer from one exporter says nothing about "
            "the others.",
        )
    yield from _notes(exported, node, scrapes, detection)
    yield from _notes_on_values(exported, node, scrapes)


def _frozen(
    frozen: list[GpuSeries], exported: int, node: Node, detection: DetectionConfig
) -> Iterator[Finding]:
    if not frozen:
        return
    window = f"{span(detection.frozen_after(node))} (three collect intervals)"
    if len(frozen) == exported:
        yield Finding(
            Code.EXPORTER_FROZEN,
            f"no energy counter on the page has changed for {window}",
            remedies.restart(
                node.runbook,
                "If the exporter collects less often than every "
                f"{span(detection.interval(node))}, give its interval with `--collect-interval`. "
                "Otherwise restart the exporter.",
            ),
            frozen[0].gpu.uuid if exported == 1 else None,
        )
        return
    for series in frozen:
        yield Finding(
            Code.EXPORTER_FROZEN,
            f"the energy counter of {node.title(series.gpu)} has not changed for {window}, "
            "but those of other GPUs have",
            remedies.careful_restart(node.runbook),
            series.gpu.uuid,
        )


def _notes(
    exported: Mapping[str, GpuSeries], node: Node, scrapes: ScrapeState, detection: DetectionConfig
) -> Iterator[Finding]:
    silent = [
        series
        for series in exported.values()
        if not (series.gpu.must_change or ENERGY in series.lost_fields)
        and not _freshness(series, node, detection)
    ]
    if silent and (
        not detection.watches(node)
        or all(t.still_for >= detection.frozen_after(node) for t in silent)
    ):
        yield Finding(
            Code.FRESHNESS_UNKNOWN,
            f"no energy counter on {counted(len(silent), 'GPU')}, and no other value has changed; "
            "an idle GPU looks the same as a frozen one",
            f"Add {ENERGY} to the exporter's counters file. A vGPU, or a GPU older than Volta, "
            "has no such counter: audit it while it is busy.",
        )
    if scrapes.observed_interval:
        yield Finding(
            Code.EXPORTER_SLOW,
            f"it collects about every {span(scrapes.observed_interval)}, and not every "
            f"{span(detection.stated_interval(node))}",
            "If that is intended, give the interval with `--collect-interval`. If not, read the "
            "exporter's log.",
        )
    if ".x" in scrapes.recent_scrapes.lstrip("."):
        failed, scrape_count = scrapes.recent_scrapes.count("x"), len(scrapes.recent_scrapes)
        yield Finding(
            Code.EXPORTER_FLAKY,
            f"{failed} of the last {scrape_count} scrapes failed or lacked a GPU, with good ones "
            "in between",
            f"Expect gaps in Prometheus. Read the exporter's log: `{node.runbook.exporter_log}`",
        )
    if scrapes.page_took > detection.timeout / 2:
        yield Finding(
            Code.EXPORTER_SLOW,
            f"the page took {span(scrapes.page_took)} of the {span(detection.timeout)} allowed",
            "Set Prometheus's scrape timeout, and the timeout of the exporter's liveness probe, "
            "to at least twice that time.",
        )


def _notes_on_values(
    exported: Mapping[str, GpuSeries], node: Node, scrapes: ScrapeState
) -> Iterator[Finding]:
    for uuid, series in exported.items():
        title = partial(node.title, series.gpu)
        if (xid := series.gpu.values.get(LAST_XID)) and not scrapes.by_agent:
            yield Finding(
                Code.XID_SEEN,
                f"the last XID on {title()} was {xid:.0f}; this metric is never reset, so the XID "
                "may be old",
                f"To see when it happened, run on the node: `{node.runbook.as_root} dmesg -T | "
                "grep Xid`",
                uuid,
            )
        if series.recovery and not series.needs_reset:
            action = RECOVERY_ACTIONS.get(series.recovery, f"recovery action {series.recovery}")
            remedy = (
                "Do not reset the GPU or drain the node for this. To see the cause, run on the "
                f"node: `{node.runbook.list_xids}`"
            )
            yield Finding(
                Code.XID_SEEN, f"the driver asks for {action} for {title()}", remedy, uuid
            )
        if uuid in scrapes.impossible:
            yield Finding(
                Code.VALUE_IMPOSSIBLE,
                f"{title()} gave {scrapes.impossible[uuid][0]}, which no GPU can have",
                "Ignore that value in dashboards and alerts. If it stays wrong, restart the "
                "exporter.",
                uuid,
            )
    if scrapes.page:
        yield from symptoms.mig_memory_note(scrapes.page)
