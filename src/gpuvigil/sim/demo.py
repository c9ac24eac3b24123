"""The demo's fleet: six faults, and healthy nodes that a simple check would report as broken."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.checks.signals import PCIE_WIDTH
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.scrape import GPU_UTIL, LAST_XID
from gpuvigil.sim import agent
from gpuvigil.sim.exporter import serving
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost

COLLECT_INTERVAL = 1.0
GPUS_PER_NODE = 8
NODES = 18
BLIND_HOSTENGINE, BREAKING, LOST_PORT = "gpu-03", "gpu-12", "gpu-14"
_PORTS = 8


@dataclass(frozen=True)
class DemoNode:
    host: SimHost
    description: str
    faults: tuple[str, ...] = ()
    """The codes of its findings, and the names of its checks."""


def demo_fleet() -> tuple[list[SimHost], list[DemoNode]]:
    names = [f"gpu-{number:02}" for number in range(1, NODES + 1)]
    fleet = [SimHost(name, gpus_of(name, GPUS_PER_NODE), COLLECT_INTERVAL) for name in names]
    idle, blind, mig, frozen, mixed, incomplete, shared, short, reloading, old_xid = fleet[1:11]
    narrow, lost_port = fleet[12:14]

    for host in fleet:
        host.gpus = [replace(gpu, has_check_fields=True) for gpu in host.gpus]
        host.add_ports(_PORTS)
    narrow.gpus[6].overrides = ((PCIE_WIDTH, 8),)
    idle.gpus = [replace(gpu, busy=False) for gpu in idle.gpus]
    mig.gpus[:4] = [replace(gpu, mig_instances=7) for gpu in mig.gpus[:4]]
    mixed.gpus[6:] = [
        replace(gpu, model="NVIDIA L4", lost_fields=frozenset({"DCGM_FI_DEV_MEMORY_TEMP"}))
        for gpu in mixed.gpus[6:]
    ]
    shared.gpus = [replace(gpu, pods=("notebook-0", "notebook-1")) for gpu in shared.gpus]
    reloading.exporter.empty_for = 3.0
    old_xid.gpus[1].overrides = ((LAST_XID, 43),)
    del short.gpus[5]

    blind.driver_up = False
    for host in fleet:
        host.boot()
    blind.driver_up = True
    frozen.exporter.gpus = [replace(gpu, frozen=True) for gpu in frozen.gpus]
    incomplete.exporter.gpus[2].lost_fields = frozenset({GPU_UTIL})

    return fleet, [
        DemoNode(
            blind,
            "has a hostengine with no GPUs, because it started before the driver",
            (Code.HOSTENGINE_BLIND, Code.EXPORTER_EMPTY),
        ),
        DemoNode(frozen, "serves the same values for ever", (Code.EXPORTER_FROZEN,)),
        DemoNode(incomplete, "lost one field of one GPU", (Code.FIELD_MISSING,)),
        DemoNode(short, "exports 7 of its 8 GPUs", (Code.GPU_MISSING,)),
        DemoNode(narrow, "has a GPU on half of its PCIe lanes", ("pcie-width",)),
        DemoNode(lost_port, "has lost an InfiniBand port", ("nic-down",)),
        DemoNode(idle, "is idle: only the energy counters move, and PCIe is at generation 1"),
        DemoNode(mig, "has MIG on four GPUs, and so no utilisation there"),
        DemoNode(mixed, "has two models with different fields"),
        DemoNode(shared, "is time-sliced, with a row for each pod"),
        DemoNode(reloading, "is empty for 3s while it reloads"),
        DemoNode(old_xid, "still shows an application's old XID"),
    ]


@asynccontextmanager
async def running(fleet: list[SimHost]) -> AsyncIterator[dict[str, agent.SimAgent]]:
    """Start the fleet's servers. Yield the agents, by node."""
    with_agent = (host for host in fleet if host.name in (BREAKING, LOST_PORT))
    agents = {host.name: agent.SimAgent(host, check_times=CheckTimes()) for host in with_agent}
    # Its agent has seen the port up.
    del agents[LOST_PORT].host.ports["mlx5_3"]
    for each in agents.values():
        each.settle()
    async with (
        serving([host.exporter for host in fleet]),
        agent.serving([*agents.values()]),
        AsyncExitStack() as engines,
    ):
        for host in fleet:
            engines.callback((await host.hostengine.listen()).close)
        yield agents
