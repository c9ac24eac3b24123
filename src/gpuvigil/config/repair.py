"""The settings for restarting an exporter or a hostengine."""

from msgspec import Struct, field

from gpuvigil.clients.hostengine import DEFAULT_PORT
from gpuvigil.clients.restart_command import RestartCommand
from gpuvigil.core.remediation.budget import Budget
from gpuvigil.core.remediation.repair_steps import RepairTimeouts


class RepairConfig(Struct, frozen=True):
    enabled: bool = field(name="repair", default=False)
    force: bool = False
    restart_command: str | None = None
    exporter_unit: str = "nvidia-dcgm-exporter"
    hostengine_unit: str = "nvidia-dcgm"
    hostengine_port: int = DEFAULT_PORT
    timeouts: RepairTimeouts = RepairTimeouts()
    budget: Budget = Budget()

    def command(self) -> RestartCommand | None:
        """Return the user's restart command, if there is one. Raises InputError."""
        text, timeout = self.restart_command, self.timeouts.step_timeout
        return RestartCommand.parse("--restart-command", text, timeout) if text else None
