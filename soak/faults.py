"""The faults of the soak. Each gets a Trial, and leaves its node healthy."""

import time

from gpuvigil.core.model.findings import Code
from soak import hardware

EXPORTER = ("exporter",)
BOTH = ("hostengine", "exporter")


async def deaf_hostengine(it):
    it.host.driver_up = False
    it.host.boot()
    it.host.driver_up = True
    await it.is_repaired(Code.HOSTENGINE_BLIND, BOTH)


async def empty_exporter(it):
    it.host.exporter.gpus = []
    await it.is_repaired(Code.EXPORTER_EMPTY, EXPORTER)


async def frozen_exporter(it):
    _freeze(it.host.exporter.gpus)
    await it.is_repaired(Code.EXPORTER_FROZEN, EXPORTER)


async def frozen_hostengine(it):
    """A frozen hostengine still lists its GPUs, so only a failed exporter restart shows it."""
    _freeze(it.host.hostengine.gpus + it.host.exporter.gpus)
    await it.is_repaired(Code.EXPORTER_FROZEN, EXPORTER, BOTH)


async def exporter_drops_a_gpu(it):
    del it.host.exporter.gpus[it.gpu.index]
    await it.is_repaired(Code.GPU_MISSING, EXPORTER)


async def exporter_drops_a_field(it):
    it.host.exporter.gpus[it.gpu.index].lost_fields = frozenset({"DCGM_FI_DEV_GPU_TEMP"})
    await it.is_repaired(Code.FIELD_MISSING, EXPORTER)


async def dark_but_hands_off(it):
    async with it.labelled("gpuvigil/hands-off", "true"):
        it.host.exporter.gpus = []
        await it.is_found(Code.EXPORTER_EMPTY)
        await it.linger()
        await it.mend()


async def fatal_xid(it):
    it.agent.log_xid(it.gpu, 48)
    async with it.quarantined():
        await it.linger()


async def fatal_then_harmless_xid(it):
    it.agent.log_xid(it.gpu, 119)
    async with it.quarantined():
        it.agent.log_xid(it.gpu, 13)
        await it.linger()


async def fatal_xid_that_the_agent_forgets(it):
    it.agent.log_xid(it.gpu, 95)
    async with it.quarantined():
        it.agent.lose_state()
        await it.linger()


async def gpu_off_the_bus_darkens_the_exporter(it):
    it.agent.log_xid(it.gpu, 79)
    async with it.quarantined():
        it.host.exporter.gpus = []
        await it.is_found(Code.EXPORTER_EMPTY)
        await it.linger()


async def harmless_xids(it):
    for code in (13, 31, 43, 45):
        it.agent.log_xid(it.gpu, code)
    await it.linger()


async def exporter_reloads(it):
    exporter = it.host.exporter
    exporter.empty_for = time.monotonic() - exporter.first_request + 3
    await it.linger()


async def gpus_fall_idle(it):
    for gpu in (*it.host.gpus, *it.host.hostengine.gpus, *it.host.exporter.gpus):
        gpu.busy = False
    await it.linger()


async def person_replaces_the_exporter(it):
    await it.delete_exporter()
    await it.linger()


async def driver_upgrade(it):
    async with it.labelled("nvidia.com/gpu-driver-upgrade-state", "pod-restart-required"):
        it.host.driver_up = False
        it.host.boot()
        it.agent.sample()
        await it.linger()
        await it.linger()
        it.host.driver_up = True
        it.host.boot()
        it.agent.sample()


def _freeze(gpus):
    for gpu in gpus:
        gpu.frozen = True


MONITORING = (
    deaf_hostengine,
    empty_exporter,
    frozen_exporter,
    frozen_hostengine,
    exporter_drops_a_gpu,
    exporter_drops_a_field,
    dark_but_hands_off,
)
GPU = (
    fatal_xid,
    fatal_then_harmless_xid,
    fatal_xid_that_the_agent_forgets,
    gpu_off_the_bus_darkens_the_exporter,
    *hardware.FAILED,
)
LOOK_ALIKES = (
    harmless_xids,
    exporter_reloads,
    gpus_fall_idle,
    person_replaces_the_exporter,
    driver_upgrade,
    *hardware.LOOK_ALIKES,
)
FAULTS = (*MONITORING, *GPU, *hardware.DEGRADED, *LOOK_ALIKES)
DECK = (*MONITORING, *GPU * 2, *hardware.DEGRADED, *LOOK_ALIKES * 3)
"""About half are harmless. Repairs are the fewest, since they take the longest."""
