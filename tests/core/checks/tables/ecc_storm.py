from gpuvigil.core.checks import signals as s
from tests.support.checks import QUIET, State, case, rising

CASES = [
    case(
        "fast growth", "corrected ECC errors rose by 3,000", State({s.ECC_CORRECTED: rising(2000)})
    ),
    case("far beyond its siblings", "its 3 siblings have at most 0", State({s.ECC_CORRECTED: 7e8})),
    case("a huge count alone", "900,000,000 corrected", State(each={s.ECC_CORRECTED: 9e8}, gpus=1)),
    case("a few", QUIET, State({s.ECC_CORRECTED: rising(2)}, minutes=60)),
    case("an old count", QUIET, State({s.ECC_CORRECTED: 60_000})),
    case("all are alike", QUIET, State(each={s.ECC_CORRECTED: 2e6})),
    case("a reset of the counter", QUIET, State({s.ECC_CORRECTED: 60_000}), State()),
]
