from gpuvigil.core.checks import signals as s
from gpuvigil.core.checks.sample import Part
from tests.support.checks import DOWN, QUIET, SKIPPED, State, case


def ports(*slots, model="MT4129"):
    found = (
        Part(slot, f"mlx5_{n} port 1", slot, model, {s.PORT_RATE: 400})
        for n, slot in enumerate(slots)
    )
    return State(sample={"ports": tuple(found)})


CASES = [
    case(
        "it is down", "mlx5_1 port 1: it is down; it was up at 400 Gb/s", State(), State(port=DOWN)
    ),
    case("it is slow", "it runs at 200 Gb/s", State(), State(port={s.PORT_RATE: 200})),
    case(
        "it is gone after a reboot",
        "it is gone",
        State(),
        State(port=None, reboot=True, minutes=12),
    ),
    case(
        "like nodes have it up",
        "on like nodes it is up at 400",
        State(port=DOWN),
        like=(State(),) * 3,
    ),
    case(
        "like nodes have one more",
        "mlx5_1 port 1: it is missing",
        State(port=None),
        like=(State(),) * 3,
    ),
    case(
        "later NICs are renamed",
        "mlx5_0 port 1: it is gone",
        ports("a/1", "b/1", "c/1"),
        ports("b/1", "c/1"),
        like=(ports("a/1", "b/1", "c/1"),) * 3,
        severity="degraded",
    ),
    case(
        "no subnet manager",
        "subnet manager",
        State(),
        State(port={s.PORT_RATE: 0}),
        severity="note",
    ),
    case("an uncabled port", QUIET, State(port=DOWN), like=(State(port=DOWN),) * 3),
    case("an uncabled port, alone", QUIET, State(port=DOWN)),
    case("mixed port speeds", QUIET, State(port={s.PORT_RATE: 100})),
    case(
        "ports that come up after a boot",
        QUIET,
        State(),
        State(each_port=DOWN, reboot=True, minutes=8),
        State(),
    ),
    case(
        "a port that is there only during a boot",
        QUIET,
        State(reboot=True),
        State(port=None, minutes=30),
    ),
    case("new PCI addresses", QUIET, ports("a/1", "b/1"), ports("c/1", "d/1")),
    case("other NICs than like nodes", QUIET, ports("a/1", model="MT4125"), like=(State(),) * 3),
    case(
        "a pod has the NIC",
        SKIPPED,
        State(),
        State(port=None, sample={"hidden_nics": frozenset({"0000:81:00.0"})}),
    ),
    case("no NICs", SKIPPED, ports(), like=(State(),) * 3),
]
