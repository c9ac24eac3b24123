from gpuvigil.core.checks import signals as s
from gpuvigil.core.model.scrape import GPU_UTIL, POWER
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP
from tests.support.checks import QUIET, SKIPPED, State, case

SLOW, CAPPED = {s.SM_CLOCK: 1100}, {s.CLOCK_EVENTS: 0x04}

CASES = [
    case("slower", "1100 MHz; its busy siblings run at 1980", State(SLOW)),
    case("hotter", "at 88 °C; its busy siblings are at 62", State({GPU_TEMP: 88}, {GPU_TEMP: 62})),
    case("slower at the same cap", "1100 MHz", State(SLOW, CAPPED | {s.SM_CLOCK: 1800})),
    case("only it reaches the power cap", QUIET, State(SLOW | CAPPED)),
    case(
        "its limit is set lower",
        QUIET,
        State(SLOW | {s.POWER_LIMIT: 300}, CAPPED | {s.SM_CLOCK: 1800}),
    ),
    case(
        "heavier work", QUIET, State(SLOW | {POWER: 690, GPU_TEMP: 80}, {POWER: 300, GPU_TEMP: 50})
    ),
    case("it is idle", QUIET, State({s.SM_CLOCK: 345, GPU_UTIL: 0})),
    case("the back row", QUIET, State({GPU_TEMP: 75}, {GPU_TEMP: 60})),
    case("one sibling", SKIPPED, State(SLOW, gpus=2)),
    case("all are idle", SKIPPED, State(each={GPU_UTIL: 0})),
]
