"""The settings of `gpuvigil gate`."""

import math

from msgspec import Struct

from gpuvigil.config.host import HostConfig


class GateConfig(Struct, frozen=True):
    expect_gpus: int = 1
    timeout: float = math.inf
    deadline: float = 60.0
    """For one try."""
    renew_after: float = math.inf
    """How long NVML may fail, with the module loaded, before the gate asks for a new container."""
    give_way: bool = False
    nvidia_smi: bool = False
    host: HostConfig = HostConfig()
