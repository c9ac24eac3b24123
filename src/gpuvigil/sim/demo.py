"""The demo's fleet: four faults, among healthy nodes that a naive check takes for faults."""

from dataclasses import dataclass, replace

from gpuvigil.core.findings import Code
from gpuvigil.core.scrape import GPU_UTIL, LAST_XID
from gpuvigil.sim.exporter import SimExporter
from gpuvigil.sim.gpu import gpus_of

COLLECT_INTERVAL = 1.0
GPUS_PER_NODE = 8
NODES = 18


@dataclass(frozen=True)
class Role:
    exporter: SimExporter
    story: str
    fault: Code | None = None


def demo_fleet() -> tuple[list[SimExporter], list[Role]]:
    names = [f"gpu-{number:02}" for number in range(1, NODES + 1)]
    fleet = [SimExporter(name, gpus_of(name, GPUS_PER_NODE), COLLECT_INTERVAL) for name in names]
    idle, empty, mig, frozen, mixed, gappy, shared, short, reloading, scarred = fleet[1:11]

    empty.gpus = []
    frozen.gpus = [replace(gpu, frozen=True) for gpu in frozen.gpus]
    gappy.gpus[2].lost_fields = frozenset({GPU_UTIL})
    del short.gpus[5]

    idle.gpus = [replace(gpu, busy=False) for gpu in idle.gpus]
    mig.gpus[:4] = [replace(gpu, mig_instances=7) for gpu in mig.gpus[:4]]
    mixed.gpus[6:] = [
        replace(gpu, model="NVIDIA L4", lost_fields=frozenset({"DCGM_FI_DEV_MEMORY_TEMP"}))
        for gpu in mixed.gpus[6:]
    ]
    shared.gpus = [replace(gpu, pods=("notebook-0", "notebook-1")) for gpu in shared.gpus]
    reloading.empty_for = 3.0
    scarred.gpus[1].overrides = ((LAST_XID, 43),)

    return fleet, [
        Role(empty, "is Ready with an empty page", Code.EXPORTER_EMPTY),
        Role(frozen, "serves the same values for ever", Code.EXPORTER_FROZEN),
        Role(gappy, "lost one field of one GPU", Code.FIELD_MISSING),
        Role(short, "exports 7 of its 8 GPUs", Code.GPU_MISSING),
        Role(idle, "is idle: only the energy counters move"),
        Role(mig, "has MIG on four GPUs, and so no utilisation there"),
        Role(mixed, "has two models with different fields"),
        Role(shared, "is time-sliced, with a row for each pod"),
        Role(reloading, "is empty for 3s while it reloads"),
        Role(scarred, "still shows an application's old XID"),
    ]
