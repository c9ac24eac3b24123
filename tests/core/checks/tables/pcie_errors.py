from gpuvigil.core.checks import signals as s
from tests.support.checks import QUIET, SKIPPED, State, case, rising

CASES = [
    case(
        "replays", "PCIe replays rose by 150 in the last 10m", State({s.PCIE_REPLAYS: rising(100)})
    ),
    case(
        "a lower limit for generation 3",
        "replays",
        State({s.PCIE_REPLAYS: rising(12), s.PCIE_MAX_GEN: 3}),
    ),
    case(
        "one fatal error",
        "fatal AER errors rose by 1",
        State({s.AER_FATAL: lambda t: t > 0}, {s.AER_FATAL: 0}),
    ),
    case("a NIC", "mlx5_1 port 1: corrected AER", State(port={s.AER_CORRECTED: rising(100)})),
    case("an old count", QUIET, State({s.PCIE_REPLAYS: 120})),
    case("a trickle", QUIET, State({s.PCIE_REPLAYS: rising(12)}, minutes=120)),
    case(
        "a reset of the counter", QUIET, State({s.PCIE_REPLAYS: 9000}), State({s.PCIE_REPLAYS: 5})
    ),
    case(
        "an hour after a burst",
        QUIET,
        State({s.PCIE_REPLAYS: rising(100)}),
        State({s.PCIE_REPLAYS: 150}, minutes=60),
    ),
    case("one sample", SKIPPED, State({s.PCIE_REPLAYS: 9000}, minutes=0.5)),
]
