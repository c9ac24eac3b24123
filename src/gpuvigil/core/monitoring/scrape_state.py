"""What the scrapes of one node add up to. It does not grow with their number."""

from collections.abc import Collection, Iterable, Mapping
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.agent_report import RESET_OR_REBOOT, Silence, Witness
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Agent, Exporter, Node
from gpuvigil.core.model.scrape import (
    ENERGY,
    LAST_XID,
    RECOVERY_ACTION,
    ROW_REMAP_FAILURE,
    AgentRows,
    Failure,
    Gpu,
    Page,
    Scrape,
    Values,
)
from gpuvigil.core.monitoring import agent_findings, symptoms
from gpuvigil.core.monitoring.detection import STILL_INTERVALS, Patience, Policy

REMEMBERED_LOOKS = 16
_LONGEST_INTERVAL = 900.0
_NOTHING = frozenset[str]()


class Streak(Struct, frozen=True):
    """A symptom, as last seen, and for how long it has shown."""

    symptom: Finding
    since: float
    until: float
    tries: int
    first_ended: float

    def outlasts(self, patience: Patience) -> bool:
        return self.tries >= patience.tries and self.until - self.since >= patience.seconds


class Track(Struct, frozen=True):
    """One GPU, as last seen."""

    gpu: Gpu
    still_since: float
    seen_at: float
    has_moved: bool
    memory_failed: bool
    lost_fields: frozenset[str]
    from_before: bool = False
    """It was read from an exporter that has since restarted, so it proves nothing of the new."""
    recovery: int | None = None
    """The last recovery action on the page. A blank field does not change it."""
    was_recovered: bool = False
    """An earlier page of this GPU asked for no reset, so a request for one is a new fault."""

    @property
    def still_for(self) -> float:
        return self.seen_at - self.still_since

    @property
    def needs_reset(self) -> bool:
        return self.recovery in RESET_OR_REBOOT

    @property
    def is_faulty(self) -> bool:
        return self.memory_failed or self.needs_reset


class History(Struct, frozen=True):
    began: float = 0.0
    tries: int = 0
    dark: Streak | None = None
    """Set while the latest scrape shows no GPU."""
    spell: Mapping[Code, Streak] = {}
    """Each symptom since the last page with a GPU. One adds nothing to the case for another."""
    lapses: str = ""
    """The latest looks, oldest first: "x" where a GPU was lacking, else "."."""
    page: Page | None = None
    """The latest page that showed a GPU. The fields below change only with such a page."""
    page_took: float = 0.0
    tracks: Mapping[str, Track] = {}
    streaks: tuple[Streak, ...] = ()
    changed_hands_at: int | None = None
    """The last try whose page had no GPU in common with the one before."""
    by_agent: bool = False
    """The exporter is our agent."""
    word: Witness | Silence | None = None
    """The latest from the node's agent, if it has one."""
    agent_rows: AgentRows | None = None
    """This and the next are of the latest scrape, also if it was dark."""
    xid_only: Mapping[str, Gpu] = {}
    impossible: Mapping[str, tuple[str, int]] = {}
    """By UUID, recent values that no GPU can have, and the try that showed them."""
    observed_interval: float = 0.0

    @property
    def witness(self) -> Witness | None:
        return self.word if isinstance(self.word, Witness) else None

    def informed(self, node: Node) -> Node:
        if self.observed_interval and isinstance(node.source, Exporter):
            source = replace(node.source, observed_interval=self.observed_interval)
            node = replace(node, source=source)
        if self.witness:
            return agent_findings.informed(node, self.witness, self.by_agent)
        return (
            agent_findings.with_count(node, self.agent_rows.expected) if self.agent_rows else node
        )

    @property
    def changed_hands(self) -> bool:
        """More than one exporter answers at this address."""
        return self.tries - (self.changed_hands_at or -REMEMBERED_LOOKS) < REMEMBERED_LOOKS


def after_restart(history: History, new_version: bool = False) -> History:
    """A new exporter must prove itself afresh, and bring back what the old one had lost.

    After a new version or counters file, what was lost is no longer owed. A fault stays.
    """
    return History(
        tracks={
            uuid: replace(
                track, from_before=True, lost_fields=_NOTHING if new_version else track.lost_fields
            )
            for uuid, track in history.tracks.items()
            if track.is_faulty or not new_version
        },
        word=history.word,
        observed_interval=0.0 if new_version else history.observed_interval,
    )


def recalled(
    failed_memory: Collection[str], lost_fields: Mapping[str, Collection[str]]
) -> dict[str, Track]:
    """Tracks for what an earlier process knew, by UUID."""
    return {
        uuid: Track(
            Gpu(uuid, "", "", "", {}, {}),
            still_since=0,
            seen_at=0,
            has_moved=False,
            memory_failed=uuid in failed_memory,
            lost_fields=frozenset(lost_fields.get(uuid, ())),
            from_before=True,
        )
        for uuid in {*failed_memory, *lost_fields}
    }


def agent_of(node: Node, history: History, latest: Page | Failure | None = None) -> Agent | None:
    if node.agent or not isinstance(node.source, Exporter) or not _is_agents(history, latest):
        return node.agent
    url = urlsplit(node.source.url)
    prefix = url.path.rstrip("/").removesuffix("/metrics")
    return Agent(f"{url.scheme}://{url.netloc}{prefix}", url.hostname or "")


def heard(history: History, word: Witness | Silence, node: Node, now: float) -> History:
    """An agent is believed only about the node that it runs on."""
    if isinstance(word, Witness):
        own = {gpu.uuid for gpu in node.known_gpus} | set(
            () if history.by_agent else history.tracks
        )
        told = {gpu.uuid for gpu in word.report.gpus} - {""}
        word = replace(word, heard_at=now)
        if told and own - {""} and own.isdisjoint(told):
            word = Silence("the agent's report is about the GPUs of another node")
    return replace(history, word=word)


def observe(history: History, scrape: Scrape, node: Node, policy: Policy) -> History:
    page = scrape.result if isinstance(scrape.result, Page) else None
    history = replace(
        history,
        agent_rows=page.agent if page else None,
        xid_only=page.xid_only if page else history.xid_only,
        began=history.began if history.tries else scrape.started,
        tries=history.tries + 1,
        by_agent=_is_agents(history, scrape.result),
    )
    node = history.informed(node)
    if dark := symptoms.darkness(node, scrape.result):
        streak = _extend(history.spell.get(dark.code), dark, scrape)
        spell = {**history.spell, dark.code: streak}
        return replace(history, dark=streak, spell=spell, lapses=_mark(history, lapse=True))

    assert page
    if history.page and history.page.gpus.keys().isdisjoint(page.gpus):
        history = replace(history, changed_hands_at=history.tries)
    remembered = history.tracks
    if len(page.gpus) >= max(len(remembered), node.expected or 0) or history.changed_hands:
        # As many as before: an absent GPU was swapped for another, not lost.
        remembered = {uuid: track for uuid, track in remembered.items() if uuid in page.gpus}
    # An exporter's page is empty while it loads a new counters file.
    reloaded = Code.EXPORTER_EMPTY in history.spell
    tracks = {
        uuid: _follow(remembered.get(uuid), gpu, scrape, reloaded)
        for uuid, gpu in page.gpus.items()
    }
    if history.witness and _is_current(page, scrape, history.witness):
        tracks = {uuid: _vouched_for(track, scrape) for uuid, track in tracks.items()}
    lost = {uuid: track.lost_fields for uuid, track in tracks.items() if track.lost_fields}
    found = [
        *symptoms.missing_gpus(node, page, (track.gpu for track in remembered.values())),
        # A value that is no number gets the page rejected, and looks like a missing field too.
        *(
            symptoms.rejected_page(page)
            if page.rejected
            else symptoms.missing_fields(node, page, lost)
        ),
        *symptoms.wrong_values(node, page, over_time=policy.watches(node)),
    ]
    earlier = {_identity(streak.symptom): streak for streak in history.streaks}
    return replace(
        history,
        dark=None,
        spell={},
        lapses=_mark(history, lapse=any(each.code is Code.GPU_MISSING for each in found)),
        page=page,
        page_took=scrape.ended - scrape.started,
        tracks={**remembered, **tracks},
        impossible=_impossible(history, page, found if policy.watches(node) else None),
        observed_interval=_observed_interval(history, tracks, policy.stated_interval(node)),
        streaks=tuple(_extend(earlier.get(_identity(each)), each, scrape) for each in found),
    )


def _impossible(
    history: History, page: Page, found: Iterable[Finding] | None
) -> dict[str, tuple[str, int]]:
    """`found` spares a second search, where the symptoms cover this."""
    oldest = history.tries - REMEMBERED_LOOKS
    recent = {uuid: it for uuid, it in history.impossible.items() if it[1] > oldest}
    wrong = page.gpus if found is None else [it.gpu for it in found if it.code is Code.VALUE_WRONG]
    for uuid in filter(None, wrong):
        if values := symptoms.impossible_values(page.gpus[uuid]):
            recent[uuid] = values, history.tries
    return recent


def _observed_interval(history: History, tracks: Mapping[str, Track], stated: float) -> float:
    """A page that looked frozen and then moves by itself is collected that rarely. If it was only
    stuck once, its next move comes soon and corrects this."""
    known, spans = history.observed_interval, []
    for uuid, track in tracks.items():
        before = history.tracks.get(uuid)
        if not track.gpu.has_heartbeat:
            continue
        if not before or before.from_before or before.still_since == track.still_since:
            return known
        # The first span is seen only in part.
        whole = track.still_since - before.still_since if before.has_moved else known
        spans.append((before.still_for, whole))
    at_least, at_most = min(spans, default=(0.0, known))
    if at_least >= STILL_INTERVALS * stated and not history.by_agent:
        return min(max(at_least, known if at_most >= known else 0), _LONGEST_INTERVAL)
    return 0.0 if at_most < known / STILL_INTERVALS else known


def _is_agents(history: History, result: Page | Failure | None) -> bool:
    return result.agent is not None if isinstance(result, Page) else history.by_agent


def _is_current(page: Page, scrape: Scrape, witness: Witness) -> bool:
    """The agent withholds old values, and its report dates the page: no cache has kept it."""
    agents_time = witness.report.time + scrape.started - witness.heard_at
    return page.agent is not None and agents_time - page.agent.sampled_at <= witness.report.max_age


def _vouched_for(track: Track, scrape: Scrape) -> Track:
    # An energy counter must still move in the end: the driver itself can freeze.
    still_since = track.still_since if track.gpu.has_heartbeat else scrape.ended
    return replace(track, has_moved=True, still_since=still_since)


def _mark(history: History, lapse: bool) -> str:
    return (history.lapses + ("x" if lapse else "."))[-REMEMBERED_LOOKS:]


def _identity(symptom: Finding) -> tuple[Code, str | None]:
    return symptom.code, symptom.gpu


def _extend(streak: Streak | None, symptom: Finding, scrape: Scrape) -> Streak:
    if streak is None:
        return Streak(symptom, scrape.started, scrape.ended, 1, scrape.ended)
    return Streak(symptom, streak.since, scrape.ended, streak.tries + 1, streak.first_ended)


def _follow(track: Track | None, gpu: Gpu, scrape: Scrape, reloaded: bool) -> Track:
    # A blank field is no recovery.
    failed = gpu.values.get(ROW_REMAP_FAILURE, track is not None and track.memory_failed) > 0
    asked = gpu.values.get(RECOVERY_ACTION, track.recovery if track else None)
    recovery = None if asked is None else int(asked)
    was_recovered = track is not None and (track.was_recovered or track.recovery == 0)
    lost = _lost_fields(track, gpu, reloaded or track.from_before) if track else _NOTHING
    # Stillness runs from the end of one scrape to the start of another: slowness adds none.
    if track is None or track.from_before:
        since, has_moved = scrape.ended, False
    elif _moved(track.gpu, gpu):
        since, has_moved = scrape.ended, True
    else:
        counter_is_new = ENERGY in gpu.values and ENERGY not in track.gpu.values
        since, has_moved = scrape.ended if counter_is_new else track.still_since, track.has_moved
    return Track(
        gpu, since, scrape.started, has_moved, failed, lost, False, recovery, was_recovered
    )


def _lost_fields(track: Track, gpu: Gpu, reloaded: bool) -> frozenset[str]:
    before, now = track.gpu.values.keys(), gpu.values.keys()
    # Both come in the page's order, so lists compare without hashing.
    if not track.lost_fields and [*before] == [*now]:
        return _NOTHING
    if before and bool(track.gpu.instances) != bool(gpu.instances):
        return _NOTHING  # MIG changes what a GPU can report.
    # Fields that go as others come are a new counters file too. The XID gauge comes by itself.
    relearn = reloaded or bool(now - before - track.lost_fields - {LAST_XID})
    # Forgiving the energy counter would let a frozen page pass as one that need not move.
    return track.lost_fields.union(before & {ENERGY} if relearn else before).difference(now)


def _moved(before: Gpu, after: Gpu) -> bool:
    if before.instances.keys() & after.instances.keys():
        return any(
            _values_moved(before.instances.get(instance, {}), values, ENERGY in after.values)
            for instance, values in after.instances.items()
        )
    return _values_moved(before.values, after.values, ENERGY in after.values)


def _values_moved(before: Values, after: Values, has_energy: bool) -> bool:
    # Old exporters print 0 for a counter that the GPU lacks. Then other values must speak.
    if has_energy and (before.get(ENERGY) != 0 or after.get(ENERGY) != 0):
        # Change, not growth: the counter starts again when the driver is reloaded.
        return ENERGY in before and ENERGY in after and before[ENERGY] != after[ENERGY]
    return any(before.get(field, value) != value for field, value in after.items())
