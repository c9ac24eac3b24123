"""What the scrapes of one node add up to. It does not grow with their number."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core import symptoms
from gpuvigil.core.findings import Code, Finding, Kind
from gpuvigil.core.inventory import Node
from gpuvigil.core.policy import Patience, Policy
from gpuvigil.core.scrape import ENERGY, ROW_REMAP_FAILURE, Gpu, Page, Scrape, Values


class Streak(Struct, frozen=True):
    """A symptom, as last seen, and for how long it has shown without a break."""

    symptom: Finding
    since: float
    until: float
    tries: int

    def outlasts(self, patience: Patience) -> bool:
        return self.tries >= patience.tries and self.until - self.since >= patience.seconds


class Track(Struct, frozen=True):
    """One GPU, as last seen."""

    gpu: Gpu
    still_since: float
    seen_at: float
    has_moved: bool
    memory_failed: bool

    @property
    def still_for(self) -> float:
        return self.seen_at - self.still_since


class History(Struct, frozen=True):
    began: float = 0.0
    tries: int = 0
    dark: Streak | None = None
    """Set while the latest scrape shows no GPU."""
    page: Page | None = None
    """The latest page that showed a GPU. The fields below change only with such a page."""
    page_took: float = 0.0
    tracks: Mapping[str, Track] = {}
    streaks: tuple[Streak, ...] = ()
    changed_hands: bool = False
    """Two pages had no GPU in common, so more than one exporter answers at this address."""


def observe(history: History, scrape: Scrape, node: Node, policy: Policy) -> History:
    history = replace(
        history, began=history.began if history.tries else scrape.started, tries=history.tries + 1
    )
    if dark := symptoms.darkness(node, scrape.result):
        # Not being let in says nothing about the exporter, so it adds nothing to the case.
        alike = history.dark and _is_sight(history.dark.symptom) == _is_sight(dark)
        return replace(history, dark=_extend(history.dark if alike else None, dark, scrape))

    page = scrape.result
    assert isinstance(page, Page)
    other_exporter = bool(history.tracks) and history.tracks.keys().isdisjoint(page.gpus)
    changed_hands = history.changed_hands or other_exporter
    remembered = {} if changed_hands else history.tracks
    found = [
        *symptoms.missing_gpus(node, page, (track.gpu for track in remembered.values())),
        *symptoms.missing_fields(node, page),
        *(symptoms.wrong_values(node, page) if policy.watches(node) else ()),
    ]
    earlier = {_identity(streak.symptom): streak for streak in history.streaks}
    tracks = {uuid: _follow(remembered.get(uuid), gpu, scrape) for uuid, gpu in page.gpus.items()}
    return replace(
        history,
        dark=None,
        page=page,
        page_took=scrape.ended - scrape.started,
        tracks={**remembered, **tracks},
        streaks=tuple(_extend(earlier.get(_identity(each)), each, scrape) for each in found),
        changed_hands=changed_hands,
    )


def _is_sight(symptom: Finding) -> bool:
    return symptom.kind is Kind.SIGHT


def _identity(symptom: Finding) -> tuple[Code, str | None]:
    return symptom.code, symptom.gpu


def _extend(streak: Streak | None, symptom: Finding, scrape: Scrape) -> Streak:
    if streak is None:
        return Streak(symptom, scrape.started, scrape.ended, 1)
    return Streak(symptom, streak.since, scrape.ended, streak.tries + 1)


def _follow(track: Track | None, gpu: Gpu, scrape: Scrape) -> Track:
    moved = track is not None and _moved(track.gpu, gpu)
    counter_is_new = track is not None and ENERGY in gpu.values and ENERGY not in track.gpu.values
    # A blank field is no recovery.
    remap_failed = gpu.values.get(ROW_REMAP_FAILURE, track is not None and track.memory_failed)
    return Track(
        gpu,
        # From the end of one scrape to the start of another: a slow answer adds no stillness.
        still_since=scrape.ended if track is None or moved or counter_is_new else track.still_since,
        seen_at=scrape.started,
        has_moved=moved or (track is not None and track.has_moved),
        memory_failed=remap_failed > 0,
    )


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
