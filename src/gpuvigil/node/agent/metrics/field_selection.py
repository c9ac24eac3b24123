"""Selects the requested DCGM fields that NVML can give, and the NVML calls for them."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.scrape import ENERGY, LAST_XID, RECOVERY_ACTION, ROW_REMAP_FAILURE
from gpuvigil.formats.metrics.counters import Counter
from gpuvigil.formats.tables import packaged_rows
from gpuvigil.node.nvml.messages import Source

CLOCK_EVENT_MASK = "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS"
XID_COUNT, XID_TOTAL = "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_EXP_XID_ERRORS_TOTAL"
CLOCK_COUNT, CLOCK_TOTAL = "DCGM_EXP_CLOCK_EVENTS_COUNT", "DCGM_EXP_CLOCK_EVENTS_TOTAL"
FROM_XIDS, FROM_CLOCK_EVENTS = (LAST_XID, XID_COUNT, XID_TOTAL), (CLOCK_COUNT, CLOCK_TOTAL)

# These are always read, because they show whether a GPU is healthy.
_VITAL = (ENERGY, "DCGM_FI_DEV_FB_FREE", RECOVERY_ACTION, ROW_REMAP_FAILURE)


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


def select(counters: Sequence[Counter]) -> Selection:
    known = nvml_sources()

    def can_be_served(counter: Counter) -> bool:
        if counter.field in known:
            return counter.type == "label" or not known[counter.field].is_text
        return counter.field in (*FROM_XIDS, *FROM_CLOCK_EVENTS) and counter.type != "label"

    served = tuple(filter(can_be_served, counters))
    names_by_field = defaultdict[str, list[str]](list)
    for counter in served:
        field = CLOCK_EVENT_MASK if counter.field in FROM_CLOCK_EVENTS else counter.field
        names_by_field[field].append(counter.name)
    sources = tuple(
        replace(known[field], requested_as=tuple(names_by_field[field]))
        for field in dict.fromkeys((*names_by_field, *_VITAL))
        if field in known
    )
    return Selection(served, sources, tuple(it for it in counters if it not in served))
