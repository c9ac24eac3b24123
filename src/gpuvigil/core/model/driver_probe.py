"""The result of one check of the NVIDIA driver."""

from msgspec import Struct

from gpuvigil.core.model.agent_report import DriverState


class DriverProbeResult(Struct, frozen=True):
    state: DriverState
    detail: str
    gpus: int = 0
    """How many GPUs answered."""


NO_MODULE = DriverProbeResult(DriverState.ABSENT, "the nvidia kernel module is not loaded")
