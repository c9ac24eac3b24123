"""Selects the requested DCGM fields that NVML can give, and the NVML calls for them."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.registry import SIGNALS
from gpuvigil.core.model.scrape import ENERGY, LAST_XID, RECOVERY_ACTION, ROW_REMAP_FAILURE
from gpuvigil.formats.metrics.counters import CHECK_COUNTERS, Counter, read_counters
from gpuvigil.formats.tables import packaged_rows, packaged_text
from gpuvigil.node.nvml.messages import Source

XID_COUNT, XID_TOTAL = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_XID_ERRORS_TOTAL"
CLOCK_COUNT, CLOCK_TOTAL = "DCGM_EXP_CLOCK_EVENTS_COUNT", "DCGM_EXP_CLOCK_EVENTS_TOTAL"
FROM_XIDS, FROM_CLOCK_EVENTS = (LAST_XID, XID_COUNT, XID_TOTAL), (CLOCK_COUNT, CLOCK_TOTAL)

# These are always read, because they show whether a GPU is healthy.
_VITAL = (ENERGY, "DCGM_FI_DEV_FB_FREE", RECOVERY_ACTION, ROW_REMAP_FAILURE)
_LINK_MASKS = (
    Source(signals.NVLINKS_UP, "link-states", member="up"),
    Source(signals.NVLINKS_DOWN, "link-states", member="down"),
)


class Selection(Struct, frozen=True):
    counters: tuple[Counter, ...]
    sources: tuple[Source, ...]
    left_out: tuple[Counter, ...]


def nvml_sources() -> dict[str, Source]:
    return {
        row["field"]: Source(
            row["field"],
            row["function"],
            int(row["argument"]) if row["argument"] else None,
            row["member"],
            row["conversion"],
            row["scope"] == "instance",
        )
        for row in packaged_rows("nvml_fields.csv")
    }


def select(counters: Sequence[Counter], with_checks: bool = False) -> Selection:
    """`with_checks` also serves the checks' fields. They are read in any case."""
    known = nvml_sources()

    def can_be_served(counter: Counter) -> bool:
        if counter.field in known:
            return counter.type == "label" or not known[counter.field].is_text
        return counter.field in (*FROM_XIDS, *FROM_CLOCK_EVENTS) and counter.type != "label"

    served = tuple(filter(can_be_served, counters))
    names_by_field = defaultdict[str, list[str]](list)
    for counter in served:
        field = signals.CLOCK_EVENTS if counter.field in FROM_CLOCK_EVENTS else counter.field
        names_by_field[field].append(counter.name)
    sources = {
        field: replace(known[field], requested_as=tuple(names_by_field[field]))
        for field in (*names_by_field, *_VITAL)
        if field in known
    }
    for source in (*(known[it] for it in sorted(SIGNALS & known.keys())), *_LINK_MASKS):
        sources.setdefault(source.field, replace(source, for_checks=True))
    left_out = tuple(it for it in counters if it not in served)
    if with_checks:
        # A new label would start a new series for each metric.
        extra = read_counters(packaged_text(CHECK_COUNTERS))[0]
        served += tuple(it for it in extra if it.field in known and it.type != "label")
    return Selection(served, tuple(sources.values()), left_out)
