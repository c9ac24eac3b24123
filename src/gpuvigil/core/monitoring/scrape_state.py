"""Summarises the scrapes of one node, in a state whose size does not grow with their number."""

from collections.abc import Collection, Iterable, Mapping
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.agent_report import RESET_OR_REBOOT, AgentUnreachable, ReceivedReport
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Agent, Exporter, Node
from gpuvigil.core.model.scrape import (
    ENERGY,
    LAST_XID,
    RECOVERY_ACTION,
    AgentRows,
    Failure,
    Gpu,
    Page,
    Scrape,
    Values,
)
from gpuvigil.core.monitoring import agent_findings, symptoms
from gpuvigil.core.monitoring.detection import STILL_INTERVALS, DetectionConfig, FailureThreshold

REMEMBERED_SCRAPES = 16
_LONGEST_INTERVAL = 900.0
_NOTHING = frozenset[str]()


class ConsecutiveFailures(Struct, frozen=True):
    """A symptom as it was last seen, and how long it has lasted."""

    symptom: Finding
    since: float
    until: float
    tries: int
    first_ended: float

    def outlasts(self, threshold: FailureThreshold) -> bool:
        return self.tries >= threshold.tries and self.until - self.since >= threshold.seconds


class GpuSeries(Struct, frozen=True, gc=False):
    """One GPU's latest values, and since when they have not changed."""

    gpu: Gpu
    still_since: float
    seen_at: float
    has_moved: bool
    lost_fields: frozenset[str]
    from_before: bool = False
    """The values are from before the exporter's last restart."""
    recovery: int | None = None
    """The last recovery action on the page. A blank field does not change it."""
    was_recovered: bool = False
    """An earlier page asked for no reset of this GPU, so a reset request is a new fault."""

    @property
    def still_for(self) -> float:
        return self.seen_at - self.still_since

    @property
    def needs_reset(self) -> bool:
        return self.recovery in RESET_OR_REBOOT


class ScrapeState(Struct, frozen=True):
    began: float = 0.0
    tries: int = 0
    no_metrics: ConsecutiveFailures | None = None
    """Set while the latest scrape shows no GPU."""
    current_outage: Mapping[Code, ConsecutiveFailures] = {}
    """Each symptom since the last page with a GPU. Each is counted on its own."""
    recent_scrapes: str = ""
    """The latest scrapes, oldest first: "x" where a GPU was missing, else "."."""
    page: Page | None = None
    """The latest page that showed a GPU. The fields below change only with such a page."""
    page_took: float = 0.0
    gpu_series: Mapping[str, GpuSeries] = {}
    gpu_failures: tuple[ConsecutiveFailures, ...] = ()
    other_exporter_at: int | None = None
    """The last scrape whose page had no GPU in common with the page before."""
    by_agent: bool = False
    """The exporter is our agent."""
    agent_answer: ReceivedReport | AgentUnreachable | None = None
    """The latest answer of the node's agent, if it has one."""
    agent_rows: AgentRows | None = None
    """This field and the next are from the latest scrape, even if it showed no GPU."""
    xid_only: Mapping[str, Gpu] = {}
    impossible: Mapping[str, tuple[str, int]] = {}
    """Recent impossible values and the number of their scrape, by UUID."""
    observed_interval: float = 0.0

    @property
    def received(self) -> ReceivedReport | None:
        return self.agent_answer if isinstance(self.agent_answer, ReceivedReport) else None

    def informed(self, node: Node) -> Node:
        if self.by_agent:
            node = agent_findings.as_agents_node(node)
        if self.observed_interval and isinstance(node.source, Exporter):
            source = replace(node.source, observed_interval=self.observed_interval)
            node = replace(node, source=source)
        if self.received:
            return agent_findings.informed(node, self.received, self.by_agent)
        return (
            agent_findings.with_count(node, self.agent_rows.expected) if self.agent_rows else node
        )

    @property
    def has_several_exporters(self) -> bool:
        """Whether more than one exporter answers at this address."""
        return self.tries - (self.other_exporter_at or -REMEMBERED_SCRAPES) < REMEMBERED_SCRAPES


def after_restart(scrapes: ScrapeState, new_version: bool = False) -> ScrapeState:
    """Return the state after the exporter restarted.

    The new exporter must show fresh values, and the fields that the old one lost. After a new
    version or counters file, lost fields are forgotten. Faults are kept.
    """
    return ScrapeState(
        gpu_series={
            uuid: replace(
                series,
                from_before=True,
                lost_fields=_NOTHING if new_version else series.lost_fields,
            )
            for uuid, series in scrapes.gpu_series.items()
            if series.needs_reset or not new_version
        },
        agent_answer=scrapes.agent_answer,
        observed_interval=0.0 if new_version else scrapes.observed_interval,
    )


def recalled(
    gpus: Collection[str], lost_fields: Mapping[str, Collection[str]]
) -> dict[str, GpuSeries]:
    """Return a series for each GPU that has a known issue in the ledger, by UUID."""
    return {
        uuid: GpuSeries(
            Gpu(uuid, "", "", "", {}, {}),
            still_since=0,
            seen_at=0,
            has_moved=False,
            lost_fields=frozenset(lost_fields.get(uuid, ())),
            from_before=True,
        )
        for uuid in {*gpus, *lost_fields}
    }


def agent_of(
    node: Node, scrapes: ScrapeState, latest: Page | Failure | None = None
) -> Agent | None:
    if node.agent or not isinstance(node.source, Exporter) or not _is_agents(scrapes, latest):
        return node.agent
    url = urlsplit(node.source.url)
    prefix = url.path.rstrip("/").removesuffix("/metrics")
    return Agent(f"{url.scheme}://{url.netloc}{prefix}", url.hostname or "")


def with_agent_answer(
    scrapes: ScrapeState, agent_answer: ReceivedReport | AgentUnreachable, node: Node, now: float
) -> ScrapeState:
    """Store the agent's answer. A report about the GPUs of another node is rejected."""
    if isinstance(agent_answer, ReceivedReport):
        own = {gpu.uuid for gpu in node.known_gpus} | set(
            () if scrapes.by_agent else scrapes.gpu_series
        )
        told = {gpu.uuid for gpu in agent_answer.report.gpus} - {""}
        agent_answer = replace(agent_answer, received_at=now)
        if told and own - {""} and own.isdisjoint(told):
            agent_answer = AgentUnreachable("the agent's report is about the GPUs of another node")
    return replace(scrapes, agent_answer=agent_answer)


def observe(
    scrapes: ScrapeState, scrape: Scrape, node: Node, detection: DetectionConfig
) -> ScrapeState:
    page = scrape.result if isinstance(scrape.result, Page) else None
    scrapes = replace(
        scrapes,
        agent_rows=page.agent if page else None,
        xid_only=page.xid_only if page else scrapes.xid_only,
        began=scrapes.began if scrapes.tries else scrape.started,
        tries=scrapes.tries + 1,
        by_agent=_is_agents(scrapes, scrape.result),
    )
    node = scrapes.informed(node)
    if no_metrics := symptoms.no_metrics(node, scrape.result):
        failures = _extend(scrapes.current_outage.get(no_metrics.code), no_metrics, scrape)
        current_outage = {**scrapes.current_outage, no_metrics.code: failures}
        return replace(
            scrapes,
            no_metrics=failures,
            current_outage=current_outage,
            recent_scrapes=_mark(scrapes, lapse=True),
        )

    assert page
    if scrapes.page and scrapes.page.gpus.keys().isdisjoint(page.gpus):
        scrapes = replace(scrapes, other_exporter_at=scrapes.tries)
    remembered = scrapes.gpu_series
    if len(page.gpus) >= max(len(remembered), node.expected or 0) or scrapes.has_several_exporters:
        # The count is the same, so a GPU that is absent was replaced and not lost.
        remembered = {uuid: series for uuid, series in remembered.items() if uuid in page.gpus}
    # An exporter's page is empty while it loads a new counters file.
    reloaded = Code.EXPORTER_EMPTY in scrapes.current_outage
    gpu_series = {
        uuid: _follow(remembered.get(uuid), gpu, scrape, reloaded)
        for uuid, gpu in page.gpus.items()
    }
    if scrapes.received and _is_current(page, scrape, scrapes.received):
        gpu_series = {uuid: _confirmed_fresh(series, scrape) for uuid, series in gpu_series.items()}
    lost = {uuid: series.lost_fields for uuid, series in gpu_series.items() if series.lost_fields}
    found = [
        *symptoms.missing_gpus(node, page, [series.gpu for series in remembered.values()]),
        # A value that is not a number makes Prometheus reject the page. It is not a missing field.
        *(
            symptoms.rejected_page(node, page)
            if page.rejected
            else symptoms.missing_fields(node, page, lost)
        ),
        *symptoms.wrong_values(node, page, over_time=detection.watches(node)),
    ]
    earlier = {_identity(failures.symptom): failures for failures in scrapes.gpu_failures}
    return replace(
        scrapes,
        no_metrics=None,
        current_outage={},
        recent_scrapes=_mark(scrapes, lapse=any(each.code is Code.GPU_MISSING for each in found)),
        page=page,
        page_took=scrape.ended - scrape.started,
        gpu_series={**remembered, **gpu_series},
        impossible=_impossible(scrapes, page, found if detection.watches(node) else None),
        observed_interval=_observed_interval(scrapes, gpu_series, detection.stated_interval(node)),
        gpu_failures=tuple(_extend(earlier.get(_identity(each)), each, scrape) for each in found),
    )


def _impossible(
    scrapes: ScrapeState, page: Page, found: Iterable[Finding] | None
) -> dict[str, tuple[str, int]]:
    """Return recent impossible values. If given, `found` says which GPUs to search."""
    oldest = scrapes.tries - REMEMBERED_SCRAPES
    recent = {uuid: it for uuid, it in scrapes.impossible.items() if it[1] > oldest}
    wrong = page.gpus if found is None else [it.gpu for it in found if it.code is Code.VALUE_WRONG]
    for uuid in filter(None, wrong):
        if values := symptoms.impossible_values(page.gpus[uuid]):
            recent[uuid] = values, scrapes.tries
    return recent


def _observed_interval(
    scrapes: ScrapeState, gpu_series: Mapping[str, GpuSeries], stated: float
) -> float:
    """Measure the collect interval of an exporter that looked frozen and then changed.

    If it was stuck only once, the next change comes soon and corrects the interval.
    """
    known, spans = scrapes.observed_interval, []
    for uuid, series in gpu_series.items():
        before = scrapes.gpu_series.get(uuid)
        if not series.gpu.must_change:
            continue
        if not before or before.from_before or before.still_since == series.still_since:
            return known
        # We did not see the start of the first interval.
        whole = series.still_since - before.still_since if before.has_moved else known
        spans.append((before.still_for, whole))
    at_least, at_most = min(spans, default=(0.0, known))
    if at_least >= STILL_INTERVALS * stated and not scrapes.by_agent:
        return min(max(at_least, known if at_most >= known else 0), _LONGEST_INTERVAL)
    return 0.0 if at_most < known / STILL_INTERVALS else known


def _is_agents(scrapes: ScrapeState, result: Page | Failure | None) -> bool:
    return result.agent is not None if isinstance(result, Page) else scrapes.by_agent


def _is_current(page: Page, scrape: Scrape, received: ReceivedReport) -> bool:
    """Return whether the agent's page is recent. The report's time shows that it is not cached."""
    agents_time = received.report.time + scrape.started - received.received_at
    return page.agent is not None and agents_time - page.agent.sampled_at <= received.report.max_age


def _confirmed_fresh(series: GpuSeries, scrape: Scrape) -> GpuSeries:
    # An energy counter must still change in the end, because the driver itself can freeze.
    still_since = series.still_since if series.gpu.must_change else scrape.ended
    return replace(series, has_moved=True, still_since=still_since)


def _mark(scrapes: ScrapeState, lapse: bool) -> str:
    return (scrapes.recent_scrapes + ("x" if lapse else "."))[-REMEMBERED_SCRAPES:]


def _identity(symptom: Finding) -> tuple[Code, str | None]:
    return symptom.code, symptom.gpu


def _extend(
    failures: ConsecutiveFailures | None, symptom: Finding, scrape: Scrape
) -> ConsecutiveFailures:
    if failures is None:
        return ConsecutiveFailures(symptom, scrape.started, scrape.ended, 1, scrape.ended)
    return ConsecutiveFailures(
        symptom, failures.since, scrape.ended, failures.tries + 1, failures.first_ended
    )


def _follow(series: GpuSeries | None, gpu: Gpu, scrape: Scrape, reloaded: bool) -> GpuSeries:
    # A blank field does not clear a fault.
    asked = gpu.values.get(RECOVERY_ACTION, series.recovery if series else None)
    recovery = None if asked is None else int(asked)
    was_recovered = series is not None and (series.was_recovered or series.recovery == 0)
    lost = _lost_fields(series, gpu, reloaded or series.from_before) if series else _NOTHING
    # Measure from the end of one scrape to the start of another, so slow scrapes add no time.
    if series is None or series.from_before:
        since, has_moved = scrape.ended, False
    elif _moved(series.gpu, gpu):
        since, has_moved = scrape.ended, True
    else:
        counter_is_new = ENERGY in gpu.values and ENERGY not in series.gpu.values
        since, has_moved = scrape.ended if counter_is_new else series.still_since, series.has_moved
    return GpuSeries(gpu, since, scrape.started, has_moved, lost, False, recovery, was_recovered)


def _lost_fields(series: GpuSeries, gpu: Gpu, reloaded: bool) -> frozenset[str]:
    before, now = series.gpu.values.keys(), gpu.values.keys()
    # Both come in the page's order, so lists compare without hashing.
    if not series.lost_fields and [*before] == [*now]:
        return _NOTHING
    if before and bool(series.gpu.instances) != bool(gpu.instances):
        return _NOTHING  # MIG changes what a GPU can report.
    # If new fields appear at the same time, the counters file changed. The XID field can appear at
    # any time.
    relearn = reloaded or bool(now - before - series.lost_fields - {LAST_XID})
    # Always require the energy counter. Without it, a frozen page would look like an idle GPU.
    return series.lost_fields.union(before & {ENERGY} if relearn else before).difference(now)


def _moved(before: Gpu, after: Gpu) -> bool:
    if before.instances.keys() & after.instances.keys():
        return any(
            _values_moved(before.instances.get(instance, {}), values, ENERGY in after.values)
            for instance, values in after.instances.items()
        )
    return _values_moved(before.values, after.values, ENERGY in after.values)


def _values_moved(before: Values, after: Values, has_energy: bool) -> bool:
    # Old exporters print 0 for a counter that the GPU lacks. Then compare the other values.
    if has_energy and (before.get(ENERGY) != 0 or after.get(ENERGY) != 0):
        # Test for any change, because the counter starts again when the driver is reloaded.
        return ENERGY in before and ENERGY in after and before[ENERGY] != after[ENERGY]
    return any(before.get(field, value) != value for field, value in after.items())
