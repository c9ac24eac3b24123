"""Decides which pods or jobs an incident has affected."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuvigil.core.history.incident import GpuFacts, Workload
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.core.text import natural_order

_MOST_WORKLOADS = 64


class ScheduledWorkload(Struct, frozen=True):
    """A pod or a job that the scheduler has given GPUs on a node. Which ones may be unknown."""

    name: str
    uid: str = ""
    job_id: str = ""
    uuids: frozenset[str] = frozenset()
    gres_indexes: frozenset[int] = frozenset()
    gres_count: int = 0
    """How many GPUs Slurm has on the node."""


class GpuUse(Struct, frozen=True):
    """What a node's exporter and agent say about the use of its GPUs."""

    labelled: Mapping[str, set[str]]
    """The UUIDs of the GPUs on whose rows each workload is named."""
    uuids: frozenset[str]
    by_gres_index: Mapping[int, str]


def gpu_use(state: NodeState) -> GpuUse:
    scrapes, labelled = state.scrapes, dict[str, set[str]]()
    for gpu in (*(it.gpu for it in scrapes.gpu_series.values()), *scrapes.xid_only.values()):
        for name in gpu.workloads:
            labelled.setdefault(name, set()).add(gpu.uuid)
    told = scrapes.received.report.gpus if scrapes.received else ()
    # Slurm numbers GPUs by device file or in NVML's order, which depends on gres.conf.
    is_one_order = all(it.minor == it.index is not None for it in told)
    by_index = {it.index or 0: it.uuid for it in told} if is_one_order else {}
    return GpuUse(labelled, frozenset({it.uuid for it in told} or state.gpus), by_index)


def affected(
    gpu: GpuFacts, use: GpuUse, scheduled: Sequence[ScheduledWorkload]
) -> tuple[Workload, ...]:
    """Return the workloads on the GPU, and those on its node that may use it."""
    gpus_by_name = {**use.labelled}
    for it in scheduled:
        gpus_by_name[it.name] = _uuids(it, use) or use.labelled.get(it.name, set())
    job_ids = {it.name: it.job_id for it in scheduled}
    found = [
        Workload(name, bool(gpu.uuid) and gpu.uuid in uuids, job_ids.get(name, ""))
        for name, uuids in gpus_by_name.items()
        if not (gpu.uuid and uuids) or gpu.uuid in uuids
    ]
    found.sort(key=lambda it: (not it.on_gpu, natural_order(it.name)))
    return tuple(found[:_MOST_WORKLOADS])


def merged(earlier: Sequence[Workload], later: Sequence[Workload]) -> tuple[Workload, ...]:
    by_name = {it.name: it for it in (*later, *earlier, *(it for it in later if it.on_gpu))}
    return tuple(by_name.values())[:_MOST_WORKLOADS]


def _uuids(workload: ScheduledWorkload, use: GpuUse) -> set[str]:
    # If Slurm has only some of the GPUs, we cannot tell which.
    indexes = workload.gres_indexes if workload.gres_count == len(use.uuids) else frozenset()
    if indexes and len(indexes) == len(use.uuids):
        return set(use.uuids)
    if indexes and indexes <= use.by_gres_index.keys():
        return {use.by_gres_index[it] for it in indexes}
    return set(workload.uuids)
