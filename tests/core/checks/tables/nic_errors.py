from gpuvigil.core.checks import signals as s
from tests.support.checks import QUIET, State, case, rising

STUCK = {s.LINK_DOWNED: 255, s.OVERRUNS: 15}

CASES = [
    case("flaps", "losses of the link rose by 3", State(port={s.LINK_DOWNED: rising(2)})),
    case("symbol errors", "symbol errors", State(port={s.SYMBOL_ERRORS: rising(30)})),
    case(
        "flaps behind a stuck counter",
        "returns of the link",
        State(port=STUCK | {s.PORT_UP: lambda t: t // 30 % 2}),
    ),
    case(
        "a counter that reaches its maximum",
        "losses of the link",
        State(port={s.LINK_DOWNED: 250}),
        State(port=STUCK, minutes=60),
        severity="degraded",
    ),
    case("old counters", QUIET, State(each_port=STUCK | {s.RECEIVE_ERRORS: 14})),
    case("a switch's reboot", QUIET, State(), State(each_port={s.LINK_DOWNED: 1})),
    case("a reset of the counters", QUIET, State(port={s.SYMBOL_ERRORS: 900}), State()),
    case(
        "flaps during a boot",
        QUIET,
        State(port={s.LINK_DOWNED: rising(2)}, reboot=True),
        State(port={s.LINK_DOWNED: 3}, minutes=9),
    ),
]
