from gpuvigil.core.checks import signals as s
from tests.support.checks import QUIET, State, case, rising

BRAKE = {s.CLOCK_EVENTS: 0x88, s.SM_CLOCK: 86}

CASES = [
    case("one GPU", "down to 86 MHz", State(BRAKE)),
    case("the whole node", "power brake", State(each=BRAKE), results=4),
    case("the clock falls later", "power brake", State({s.CLOCK_EVENTS: 0x88}), State(BRAKE)),
    case("between samples", "for 75% of the time", State({s.BRAKE_TIME: rising(45e9)}, minutes=3)),
    case("a load spike", QUIET, State(BRAKE, minutes=0.5), State()),
    case("the power cap", QUIET, State(each={s.CLOCK_EVENTS: 0x04, s.SM_CLOCK: 1400})),
    case("heat", QUIET, State({s.CLOCK_EVENTS: 0x48, s.SM_CLOCK: 700})),
]
