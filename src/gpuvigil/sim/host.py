"""A simulated node. Its hostengine and exporter keep the GPUs that they found at their start."""

from dataclasses import replace

from gpuvigil.core.checks import signals
from gpuvigil.sim.exporter import SimExporter
from gpuvigil.sim.gpu import SimGpu
from gpuvigil.sim.hostengine import SimHostengine


class SimHost:
    """A fault on the exporter's GPUs ends when the exporter restarts.

    One on the hostengine's GPUs ends when both have restarted, in order. One on the host's GPUs
    never ends.
    """

    def __init__(self, name: str, gpus: list[SimGpu], interval: float = 1.0) -> None:
        self.name = name
        self.gpus = gpus
        self.driver_up = True
        self.ports: dict[str, dict[str, float]] = {}
        """The signals of each NIC's only port. Only an agent reads them."""
        self.hostengine = SimHostengine()
        self.exporter = SimExporter(name, [], interval)
        self.hostengine_log = ""
        self.exporter_log = ""

    def add_ports(self, count: int) -> None:
        healthy = {signals.PORT_RATE: 400.0, signals.PORT_UP: 1.0, signals.LINK_DOWNED: 0.0}
        self.ports = {f"mlx5_{number}": dict(healthy) for number in range(count)}

    def boot(self) -> None:
        self.start_hostengine()
        self.start_exporter()

    def start_hostengine(self) -> None:
        self.hostengine.gpus = [replace(gpu) for gpu in self.gpus] if self.driver_up else None
        self.hostengine.hung = False
        self.hostengine_log = "Started host engine version 4.4.2 using port number: 5555\n"
        if not self.driver_up:
            self.hostengine_log += "ERROR Cannot load NVML; DCGM will proceed without GPUs\n"

    def start_exporter(self) -> None:
        self.exporter.gpus = [replace(gpu) for gpu in self.hostengine.gpus or ()]
        self.exporter_log = 'level=INFO msg="Starting dcgm-exporter"\n'
        if not self.exporter.gpus:
            self.exporter_log += (
                'level=INFO msg="Not collecting GPU metrics; Cannot perform the requested '
                "operation because NVML doesn't exist on this system\"\n"
            )
