"""Converts NVML's units to DCGM's, by the names in nvml_fields.csv. None means no value."""

import math
from collections.abc import Callable
from typing import Any

import pynvml

_MIB = 1 << 20
_BRANDS = {
    pynvml.NVML_BRAND_QUADRO: "Quadro",
    pynvml.NVML_BRAND_TESLA: "Tesla",
    pynvml.NVML_BRAND_NVS: "NVS",
    pynvml.NVML_BRAND_GRID: "Grid",
    pynvml.NVML_BRAND_GEFORCE: "GeForce",
    pynvml.NVML_BRAND_TITAN: "Titan",
    pynvml.NVML_BRAND_NVIDIA_VAPPS: "NVIDIA Virtual Applications",
    pynvml.NVML_BRAND_NVIDIA_VPC: "NVIDIA Virtual PC",
    pynvml.NVML_BRAND_NVIDIA_VCS: "NVIDIA Virtual Compute Server",
    pynvml.NVML_BRAND_NVIDIA_VWS: "NVIDIA RTX Virtual Workstation",
    pynvml.NVML_BRAND_NVIDIA_CLOUD_GAMING: "NVIDIA Cloud Gaming",
    pynvml.NVML_BRAND_QUADRO_RTX: "Quadro RTX",
    pynvml.NVML_BRAND_NVIDIA_RTX: "NVIDIA RTX",
    pynvml.NVML_BRAND_NVIDIA: "NVIDIA",
}
# DCGM numbers the modes without NVML's mode 1, which no driver has any more.
_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_PROHIBITED: 1,
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: 2,
}


def _used_share(memory: Any) -> float | None:
    usable = memory.total - getattr(memory, "reserved", 0)
    return memory.used / usable if usable else None


def _licensed(licence: Any) -> int:
    count = licence.licensableFeaturesCount if licence.isGridLicenseSupported else 0
    return int(
        any(
            it.featureCode == pynvml.NVML_GRID_LICENSE_FEATURE_CODE_VGPU and it.featureState > 0
            for it in licence.gridLicensableFeatures[:count]
        )
    )


CONVERSIONS: dict[str, Callable[[Any], int | float | str | None]] = {
    "": lambda value: value,
    "text": str,
    "brand": lambda brand: _BRANDS.get(brand, "Unknown"),
    "compute-mode": lambda mode: _COMPUTE_MODES.get(mode, mode),
    "milli": lambda value: value / 1000,
    "whole-milli": lambda value: float(value // 1000),
    "mib": lambda size: size // _MIB,
    "percent": lambda value: value / 100 if math.isfinite(value) else None,
    "mib-to-bytes": lambda rate: int(rate * _MIB) if math.isfinite(rate) else None,
    "used-share": _used_share,
    "licensed": _licensed,
}
