"""The settings of `gpuvigil probe`."""

from msgspec import Struct

from gpuvigil.config.access import AccessConfig
from gpuvigil.config.host import HostConfig


class ProbeConfig(Struct, frozen=True):
    hostengine: tuple[str | None, int] | None = None
    exporter: str | None = None
    timeout: float = 10.0
    host: HostConfig = HostConfig()
    access: AccessConfig = AccessConfig()
