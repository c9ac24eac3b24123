"""Makes a sample for the checks from an exporter's page."""

from functools import lru_cache

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.scrape import ENERGY, MIG_MODE, Gpu, Page, Values
from gpuvigil.core.monitoring import value_ranges
from gpuvigil.core.monitoring.scrape_state import ScrapeState
from gpuvigil.core.text import slot_of

_ROUNDING = 1e-6
_slot_of = lru_cache(maxsize=1024)(slot_of)


def page_sample(
    node: Node, scrapes: ScrapeState, frozen_after: float, since: float, outages: int
) -> NodeSample | None:
    """Return the latest page's sample, without values that are frozen or impossible.

    `since` is the time of the last sample. `outages` counts how often the page has been gone.
    """
    if not (page := scrapes.page) or scrapes.no_metrics:
        return None
    doubted = {it.symptom.gpu for it in scrapes.gpu_failures}.union(scrapes.impossible)
    gpus, time, is_repeat = [], 0.0, True
    for uuid, gpu in page.gpus.items():
        series = scrapes.gpu_series[uuid]
        values = _believable(gpu.values) if uuid in doubted else gpu.values
        must_change, time = gpu.must_change, series.seen_at
        if values and not (must_change and series.still_for >= frozen_after):
            gpus.append(_part(gpu, values, page))
            is_repeat = is_repeat and must_change and series.still_since <= since + _ROUNDING
    if not gpus:
        return None
    due = 0 if node.expected_may_be_shares else node.expected or 0
    return NodeSample(
        time + scrapes.page_took,
        tuple(gpus),
        max(due, len(scrapes.gpu_series)),
        page.driver,
        page.vbios,
        switches=tuple(
            Part(f"nvswitch{index}", f"NVSwitch {index}", f"nvswitch{index}", "", values)
            for index, values in page.switches.items()
        ),
        # A page shows a reboot by its energy counter. Without that, each outage may be a reboot.
        load="" if ENERGY in gpus[0].values else str(outages),
        is_repeat=is_repeat,
    )


def _part(gpu: Gpu, values: Values, page: Page) -> Part:
    # DCGM gives the state of link 0 as the GPU's.
    if links := page.links.get(gpu.uuid):
        values = {**values, **signals.link_masks(links)}
    elif signals.NVLINK_STATE in values:
        values = {**values, **_masks_of_link_0(values[signals.NVLINK_STATE])}
    slot = _slot_of(gpu.pci) or f"gpu{gpu.index}"
    is_mig = bool(gpu.instances or values.get(MIG_MODE))
    return Part(gpu.uuid, gpu.index, slot, gpu.model, values, is_mig)


@lru_cache(maxsize=8)
def _masks_of_link_0(state: float) -> Values:
    return signals.link_masks({0: state})


def _believable(values: Values) -> Values:
    if value_ranges.has_only_zeros(values):
        return {}
    return {field: it for field, it in values.items() if value_ranges.is_possible(field, it)}
