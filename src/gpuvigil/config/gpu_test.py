"""The settings of `gpuvigil test`."""

from msgspec import Struct, field

from gpuvigil.config.host import HostConfig

TIMEOUTS = {"quick": 120.0, "full": 1800.0}


class GpuTestConfig(Struct, frozen=True):
    level: str = "quick"
    gpus: tuple[str, ...] = field(name="gpu", default=())
    timeout: float | None = None
    require_all: bool = False
    host: HostConfig = HostConfig()

    @property
    def seconds(self) -> float:
        return self.timeout or TIMEOUTS[self.level]
