from gpuvigil.core.checks import signals as s
from tests.support.checks import QUIET, State, case

CASES = [
    case("near 512 rows", "470 rows", State({s.REMAPPED_ROWS: 470})),
    case("a full bank", "no spare row", State({s.FULL_BANKS: 1})),
    case("SRAM", "SRAM errors", State({s.SRAM_EXCEEDED: 1})),
    case("unrepairable", "cannot be repaired", State({s.UNREPAIRABLE: 1}, {s.UNREPAIRABLE: 0})),
    case(
        "retired pages",
        "58 pages",
        State(dict(zip(s.RETIRED_PAGES, (50, 8), strict=True)), dict.fromkeys(s.RETIRED_PAGES, 0)),
    ),
    case("repairs that worked", QUIET, State({s.REMAPPED_ROWS: 9, s.RETIRED_PAGES[0]: 3})),
]
