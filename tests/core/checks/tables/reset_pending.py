from gpuvigil.core.checks import signals as s
from tests.support.checks import SKIPPED, State, case

CASES = [
    case("a remap, with no ECC error", "a row remap waits", State({s.REMAP_PENDING: 1})),
    case(
        "before Ampere",
        "a page retirement",
        State({s.RETIRED_PENDING: 1}, {s.REMAP_PENDING: None, s.RETIRED_PENDING: 0}),
    ),
    case("MIG hides it", SKIPPED, State({s.REMAP_PENDING: None}, mig=True)),
]
