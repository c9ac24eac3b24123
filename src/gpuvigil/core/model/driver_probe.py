"""What one try at the driver found."""

from msgspec import Struct

from gpuvigil.core.model.agent_report import DriverState


class DriverProbeResult(Struct, frozen=True):
    state: DriverState
    detail: str
    gpus: int = 0
    """Those that answered."""


NO_MODULE = DriverProbeResult(DriverState.ABSENT, "the nvidia kernel module is not loaded")
