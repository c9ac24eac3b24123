from gpuvigil.core.checks import signals as s
from tests.support.checks import QUIET, State, case, links, rising

RECOVERED = s.NVLINK_RECOVERIES[2]

CASES = [
    case(
        "CRC errors",
        "NVLink CRC errors rose by 1,500",
        State({s.NVLINK_CRC_ERRORS[0]: rising(1000)}),
    ),
    case("replays", "NVLink replays", State({s.NVLINK_REPLAYS[1]: rising(40)})),
    case(
        "one recovery on Blackwell",
        "NVLink recoveries rose by 1",
        State({RECOVERED: lambda t: 5 + (t > 0)}, {RECOVERED: 5}),
    ),
    case("old counts", QUIET, State(each={s.NVLINK_CRC_ERRORS[0]: 1e6, RECOVERED: 40})),
    case("a few CRC errors", QUIET, State({s.NVLINK_CRC_ERRORS[0]: rising(4)}, minutes=60)),
    case(
        "while links train",
        QUIET,
        State(),
        State(links(1) | {RECOVERED: rising(10)}, reboot=True),
        State({RECOVERED: 15}),
    ),
]
