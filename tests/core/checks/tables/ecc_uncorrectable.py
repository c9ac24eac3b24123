from gpuvigil.core.checks import signals as s
from tests.support.checks import QUIET, SKIPPED, State, case

CASES = [
    case("volatile errors", "12 uncorrectable ECC errors", State({s.ECC_UNCORRECTED: 12})),
    case("the lifetime count", QUIET, State({"DCGM_FI_DEV_ECC_DBE_AGG_TOTAL": 40})),
    case("ECC is off", SKIPPED, State(each={s.ECC_MODE: 0})),
]
