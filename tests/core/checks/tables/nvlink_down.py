from gpuvigil.core.checks import signals as s
from gpuvigil.core.model.scrape import ENERGY, RECOVERY_ACTION
from tests.support.checks import ALL_LINKS, QUIET, SKIPPED, State, case, links

CARD = "NVIDIA A100 80GB PCIe"
NONE_UP = links(ALL_LINKS)

CASES = [
    case("it was up", "NVLink 3 is down; it had 18 up", State(), State(links(8))),
    case(
        "all lose one, across a reboot",
        "it had 18 up",
        State(),
        State(each=links(8), reboot=True, minutes=12),
        results=4,
    ),
    case("its siblings", "NVLinks 0, 1 are down; its 3 siblings have 18 up", State(links(3))),
    case("all of its links", "its 3 siblings have 18 up", State(NONE_UP)),
    case(
        "like nodes",
        "it has 17 NVLinks up; on like nodes it has 18",
        State(each=links(1)),
        like=(State(),) * 3,
        results=4,
    ),
    case("a bridge that was up", "it had 18 up", State(model=CARD), State(NONE_UP, model=CARD)),
    case(
        "links that train after a boot",
        QUIET,
        State(),
        State(NONE_UP, reboot=True, minutes=8),
        State(),
    ),
    case("while they train", SKIPPED, State(), State(NONE_UP, reboot=True, minutes=8)),
    case("after a driver load", SKIPPED, State(), State(NONE_UP, sample={"load": "2"}, minutes=8)),
    case(
        "after a reset",
        SKIPPED,
        State({RECOVERY_ACTION: 1}),
        State(NONE_UP | {RECOVERY_ACTION: 0}, minutes=8),
    ),
    case(
        "after the energy counter starts again",
        SKIPPED,
        State(),
        State(NONE_UP | {ENERGY: 9}, minutes=8),
    ),
    case("a first start on a new driver", SKIPPED, State(NONE_UP | {ENERGY: 70_000}, minutes=8)),
    case("one sample", QUIET, State(), State(links(8), minutes=0.5), State()),
    case("sleeping links", QUIET, State(), State(s.link_masks(dict.fromkeys(range(18), 2)))),
    case("MIG", SKIPPED, State(), State(NONE_UP, mig=True, minutes=30)),
    case("links to a lost GPU", SKIPPED, State(), State(links(7), answering=3, minutes=30)),
    case("a lone PCIe card", SKIPPED, State(each=NONE_UP, gpus=1, model=CARD)),
    case("a card with no bridge beside a pair", QUIET, State(NONE_UP, gpus=3, model=CARD)),
    case(
        "a virtual machine with one GPU",
        SKIPPED,
        State(each=NONE_UP, gpus=1),
        like=(State(gpus=1),) * 3,
    ),
]
