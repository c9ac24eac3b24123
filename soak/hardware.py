"""The soak's faults for the hardware checks, and the healthy states that look like them."""

from gpuvigil.core.checks import signals
from gpuvigil.core.model.scrape import GPU_UTIL
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP
from gpuvigil.sim.gpu import NVLINKS

_ALL_LINKS = 2**NVLINKS - 1
_DOWN = {signals.PORT_RATE: 0, signals.PORT_UP: 0}


def _reads(it, values):
    """Return a change of the trial's GPU. A value can be a function of the sample's number."""

    def change(number):
        it.gpu.overrides = tuple(
            (name, value(number) if callable(value) else value) for name, value in values.items()
        )

    return change


def _degraded(title, values, *checks):
    async def fault(it):
        await it.is_degraded(_reads(it, values), *checks)

    fault.__name__ = title
    return fault


def _harmless(title, values, minutes=15):
    async def look_alike(it):
        async with it.with_hardware():
            await it.sample(minutes, _reads(it, values))
            await it.linger()

    look_alike.__name__ = title
    return look_alike


async def slow_gpu(it):
    slow = _reads(it, {signals.SM_CLOCK: 700})

    def change(number):
        # An earlier trial may have left the node idle.
        for gpu in it.host.gpus:
            gpu.busy = True
        slow(number)

    await it.is_degraded(change, "slow-gpu")


async def port_goes_down(it):
    await it.is_degraded(lambda _: it.host.ports["mlx5_0"].update(_DOWN), "nic-down")


async def nic_is_lost(it):
    await it.is_degraded(lambda _: it.host.ports.pop("mlx5_1", None), "nic-down")


async def port_flaps(it):
    def flap(number):
        it.host.ports["mlx5_0"][signals.LINK_DOWNED] = number

    await it.is_degraded(flap, "nic-errors")


async def nvlink_goes_down(it):
    await it.fails_a_check(lambda _: setattr(it.gpu, "links_down", 1 << 7))


async def fabric_fails(it):
    await it.fails_a_check(_reads(it, {signals.FABRIC_STATUS: 4}), minutes=1.5)


async def fabric_never_finishes(it):
    await it.fails_a_check(_reads(it, {signals.FABRIC_STATUS: 2}), minutes=11.5)


async def links_train_after_a_boot(it):
    async with it.with_hardware():
        for gpu in it.host.gpus:
            gpu.links_down, gpu.overrides = _ALL_LINKS, ((signals.FABRIC_STATUS, 2),)
        for port in it.host.ports.values():
            port.update(_DOWN)
        it.agent.reboot()
        await it.sample(6)
        await it.linger()


async def mig_switches_links_off(it):
    async with it.with_hardware():
        it.gpu.mig_instances, it.gpu.links_down = 7, _ALL_LINKS
        await it.sample(15)
        await it.linger()


_SLOW = {signals.SM_CLOCK: 700}
DEGRADED = (
    _degraded("remap_is_pending", {signals.REMAP_PENDING: 1}, "reset-pending"),
    _degraded("uncorrectable_errors", {signals.ECC_UNCORRECTED: 2}, "ecc-uncorrectable"),
    _degraded("storm_of_errors", {signals.ECC_CORRECTED: lambda n: 900 * n}, "ecc-storm"),
    _degraded("worn_memory", {signals.FULL_BANKS: 1}, "memory-worn"),
    _degraded(
        "heat",
        {GPU_TEMP: 84, GPU_UTIL: 0, signals.SM_CLOCK: 700, signals.CLOCK_EVENTS: 0x20},
        "thermal-slowdown",
    ),
    _degraded(
        "power_brake",
        {signals.SM_CLOCK: 86, signals.CLOCK_EVENTS: 0x88, GPU_UTIL: 0},
        "power-brake",
    ),
    # An earlier trial may have left the GPU idle, and at generation 1 it may switch lanes off.
    _degraded("narrow_link", {signals.PCIE_WIDTH: 8, signals.PCIE_GEN: 5}, "pcie-width"),
    _degraded("pcie_replays", {signals.PCIE_REPLAYS: lambda n: 50 * n}, "pcie-errors"),
    _degraded("nvlink_errors", {signals.NVLINK_REPLAYS[0]: lambda n: 50 * n}, "nvlink-errors"),
    slow_gpu,
    port_goes_down,
    nic_is_lost,
    port_flaps,
)
FAILED = (nvlink_goes_down, fabric_fails, fabric_never_finishes)
LOOK_ALIKES = (
    _harmless("idle_link", {signals.PCIE_GEN: 1, GPU_UTIL: 0, signals.SM_CLOCK: 345}),
    _harmless("power_cap", _SLOW | {signals.CLOCK_EVENTS: 0x04}),
    _harmless("trickle_of_replays", {signals.PCIE_REPLAYS: lambda n: n}),
    _harmless("one_power_brake_sample", _SLOW | {signals.CLOCK_EVENTS: 0x88}, minutes=0.5),
    links_train_after_a_boot,
    mig_switches_links_off,
)
