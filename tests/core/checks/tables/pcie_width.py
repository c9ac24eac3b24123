from gpuvigil.core.checks import signals as s
from gpuvigil.core.model.scrape import GPU_UTIL
from tests.support.checks import QUIET, SKIPPED, State, case

X8, IDLE = {s.PCIE_WIDTH: 8}, {GPU_UTIL: 0, s.PCIE_GEN: 1}

CASES = [
    case("its siblings", "x8; its 3 siblings have x16", State(X8)),
    case("its own past", "x8; it was x16", State(), State(each=X8, reboot=True), results=4),
    case("like nodes", "x8; like nodes have x16", State(each=X8), like=(State(),) * 3, results=4),
    case("a NIC", "mlx5_1 port 1: x4; its 3 siblings", State(port={s.PCIE_WIDTH: 4})),
    case("slow under load", "generation 2 under load; it should be 5", State({s.PCIE_GEN: 2})),
    case("slow, and then idle", "generation 2", State({s.PCIE_GEN: 2}), State(IDLE, minutes=30)),
    case("an idle link at generation 1", QUIET, State(), State(IDLE)),
    case("an idle card that also narrows", SKIPPED, State(), State(IDLE | X8)),
    case("wide again while idle", QUIET, State(X8), State(IDLE), like=(State(),) * 3),
    case("a fleet wired with x8", QUIET, State(each=X8), like=(State(each=X8),) * 3),
    case("one slot with x8 in each node", QUIET, State(X8), like=(State(X8),) * 3),
    case("a slot that has only x8", QUIET, State(X8 | {s.PCIE_MAX_WIDTH: 8}), like=(State(),) * 3),
    case("two builds", QUIET, State(each=X8), like=(State(each=X8),) * 2 + (State(),) * 4),
    case("an older host", QUIET, State(each={s.PCIE_GEN: 4, s.PCIE_MAX_GEN: 4})),
]
