from tests.support.checks import QUIET, SKIPPED, State, case

OLD, NEW = State(sample={"driver": "570.86.15"}), State()

CASES = [
    case(
        "the driver", "driver is 570.86.15; most like nodes have 580.105.08", OLD, like=(NEW,) * 3
    ),
    case(
        "the VBIOS", "its VBIOS is 96.00.30", State(sample={"vbios": "96.00.30"}), like=(NEW,) * 3
    ),
    case("a rolling upgrade, half done", QUIET, OLD, like=(OLD, OLD, NEW, NEW, NEW)),
    case("the first node of a rolling upgrade", SKIPPED, OLD, NEW, like=(OLD,) * 9),
    case(
        "a day later",
        "its driver is 580",
        OLD,
        State(minutes=1440),
        like=(OLD,) * 9,
        severity="note",
    ),
    case("another model", SKIPPED, OLD, like=(State(model="NVIDIA L4"),) * 3),
    case("another count", SKIPPED, OLD, like=(State(gpus=8),) * 3),
    case("one like node", SKIPPED, OLD, like=(NEW,)),
]
