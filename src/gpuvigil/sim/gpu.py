"""A simulated GPU: what DCGM would read from it at each collection."""

import uuid
from dataclasses import dataclass

from gpuvigil.core.checks import signals
from gpuvigil.core.model.scrape import ENERGY, ENGINE_ACTIVE, GPU_UTIL, MIG_MODE, ROW_REMAP_FAILURE
from gpuvigil.core.monitoring.symptoms import NOT_ON_MIG

H100 = "NVIDIA H100 80GB HBM3"
NVLINKS = 18
_ZERO_IF_HEALTHY = (
    signals.ECC_CORRECTED,
    signals.ECC_UNCORRECTED,
    signals.REMAP_PENDING,
    signals.FULL_BANKS,
    signals.SRAM_EXCEEDED,
    signals.BRAKE_TIME,
    *signals.THERMAL_TIMES,
    *signals.NVLINK_REPLAYS,
    *signals.NVLINK_CRC_ERRORS,
)
_NOT_ON_VGPU = ("TEMP", "POWER", "ENERGY", "REMAP", "PROF")


@dataclass
class SimGpu:
    host: str
    index: int
    model: str = H100
    busy: bool = True
    virtual: bool = False
    mig_instances: int = 0
    pods: tuple[str, ...] = ()
    frozen: bool = False
    lost_fields: frozenset[str] = frozenset()
    overrides: tuple[tuple[str, float], ...] = ()
    has_check_fields: bool = False
    """The exporter has the counters file for the checks."""
    links_down: int = 0
    """A bit mask of its NVLinks."""

    @property
    def uuid(self) -> str:
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{self.index}.{self.host}')}"

    @property
    def pci(self) -> str:
        return f"0000:{0x18 + self.index:02x}:00"

    def read(self, collection: int) -> dict[str, float]:
        """Return the default counters, without the XID gauge, which a healthy GPU often lacks."""
        tick = 0 if self.frozen else collection
        wobble = (tick * 7 + self.index * 3) % 11 if self.busy else 0
        load = 0.88 + wobble / 100 if self.busy else 0.0
        values: dict[str, float] = {
            "DCGM_FI_DEV_SM_CLOCK": 1980 if self.busy else 345,
            "DCGM_FI_DEV_MEM_CLOCK": 2619,
            "DCGM_FI_DEV_MEMORY_TEMP": 38 + int(30 * load),
            "DCGM_FI_DEV_GPU_TEMP": 31 + int(40 * load),
            "DCGM_FI_DEV_POWER_USAGE": 71.5 + 600 * load,
            ENERGY: 83_000_000_000 + self.index * 1_234_567 + tick * 71_500,
            "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": 0,
            GPU_UTIL: int(100 * load),
            "DCGM_FI_DEV_MEM_COPY_UTIL": int(60 * load),
            "DCGM_FI_DEV_ENC_UTIL": 0,
            "DCGM_FI_DEV_DEC_UTIL": 0,
            "DCGM_FI_DEV_FB_FREE": 9_000 if self.busy else 81_000,
            "DCGM_FI_DEV_FB_USED": 72_000 if self.busy else 0,
            "DCGM_FI_DEV_FB_RESERVED": 559,
            "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS": 0,
            "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS": 0,
            ROW_REMAP_FAILURE: 0,
            "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL": int(9_000 * load),
            "DCGM_FI_DEV_VGPU_LICENSE_STATUS": 0,
            ENGINE_ACTIVE: load,
            "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": load * 0.6,
            "DCGM_FI_PROF_DRAM_ACTIVE": load * 0.4,
            "DCGM_FI_PROF_PCIE_TX_BYTES": int(3e8 * load),
            "DCGM_FI_PROF_PCIE_RX_BYTES": int(9e8 * load),
        }
        if self.has_check_fields:
            values |= self._check_fields()
        values.update(self.overrides)
        absent = set(self.lost_fields)
        if self.mig_instances:
            absent |= NOT_ON_MIG
        if self.virtual:
            absent |= {name for name in values if any(part in name for part in _NOT_ON_VGPU)}
        return {name: value for name, value in values.items() if name not in absent}

    def _check_fields(self) -> dict[str, float]:
        return {
            **dict.fromkeys(_ZERO_IF_HEALTHY, 0),
            signals.ECC_MODE: 1,
            signals.CLOCK_EVENTS: 0 if self.busy else 1,
            signals.MAX_SM_CLOCK: 1980,
            signals.SLOWDOWN_TEMP: 89,
            signals.POWER_LIMIT: 700,
            signals.PCIE_WIDTH: 16,
            signals.PCIE_MAX_WIDTH: 16,
            signals.PCIE_GEN: 5 if self.busy else 1,
            signals.PCIE_MAX_GEN: 5,
            signals.FABRIC_STATUS: 3,
            signals.NVLINK_STATE: 1 - self.links_down % 2,
            MIG_MODE: int(self.mig_instances > 0),
        }


def gpus_of(host: str, count: int = 8) -> list[SimGpu]:
    return [SimGpu(host, index) for index in range(count)]
