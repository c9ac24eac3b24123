from gpuvigil.core.checks import signals as s
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP
from tests.support.checks import QUIET, SKIPPED, State, case, rising

HOT = {GPU_TEMP: 86, s.SM_CLOCK: 705}
ONLY_TEMPERATURE = dict.fromkeys((s.CLOCK_EVENTS, s.SLOWDOWN_TEMP, *s.THERMAL_TIMES))

CASES = [
    case("hardware", "down to 705 MHz at 86 °C", State(HOT | {s.CLOCK_EVENTS: 0x48})),
    case("software", "heat holds", State(HOT | {s.CLOCK_EVENTS: 0x24})),
    case("an old driver", "heat holds", State(HOT | {s.CLOCK_EVENTS: 0x08})),
    case(
        "between samples",
        "for 80% of the time",
        State({s.THERMAL_TIMES[1]: rising(48e9)}, minutes=3),
    ),
    case("past its own limit", "at 90 °C", State({GPU_TEMP: 90})),
    case("a default page", "at 97 °C", State({GPU_TEMP: 97}, ONLY_TEMPERATURE)),
    case("a default page that is warm", SKIPPED, State({GPU_TEMP: 88}, ONLY_TEMPERATURE)),
    case("the power cap", QUIET, State(HOT | {s.CLOCK_EVENTS: 0x04})),
    case("idle", QUIET, State({s.CLOCK_EVENTS: 0x01, s.SM_CLOCK: 345})),
    case(
        "a cool GPU",
        QUIET,
        State({s.CLOCK_EVENTS: 0x20, GPU_TEMP: 39, s.MEMORY_TEMP: 46, s.SM_CLOCK: 345}),
    ),
    case("one sample", QUIET, State(HOT | {s.CLOCK_EVENTS: 0x48}, minutes=0.5), State()),
    case("an old time", QUIET, State({s.THERMAL_TIMES[0]: 9e12})),
]
