from gpuvigil.core.checks import signals as s
from gpuvigil.core.model.scrape import ROW_REMAP_FAILURE
from tests.support.checks import QUIET, State, case

CASES = [
    case("the flag is set", "row remapping has failed", State({ROW_REMAP_FAILURE: 1})),
    case("remaps that worked", QUIET, State({s.REMAPPED_ROWS: 8})),
]
