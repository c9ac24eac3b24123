"""The size of a soak, the watch's settings for it, and the time limits."""

import math
from dataclasses import dataclass

from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.remediation.budget import Budget

ATTEMPTS_PER_NODE = Budget().max_attempts
_LEASE = 4


@dataclass(frozen=True)
class Scale:
    """Times are seconds."""

    nodes: int = 200
    faults: int = 1000
    at_once: int = 60
    kills: int = 8
    api_restarts: int = 3
    interval: float = 3.0
    hold: float = 3.0
    repair_percent: int = 5
    quarantine_percent: int = 12
    remediation_percent: int = 9
    action_time: float = 120.0
    """It includes the wait for the budget."""
    slack: float = 1.0
    """Multiplies every time limit, for a busy machine."""

    @property
    def options(self):
        return [
            f"--interval={self.interval:g}s",
            f"--hold={self.hold:g}s",
            "--grace=3s",
            f"--lease-duration={_LEASE}s",
            f"--max-concurrent-percent={self.repair_percent}",
            f"--max-quarantine-percent={self.quarantine_percent}",
            f"--max-per-hour={self.nodes * ATTEMPTS_PER_NODE}",
            "--outage-percent=100",
        ]

    @property
    def policy(self):
        return {
            "version": 1,
            "budgets": {"remediate": f"{self.remediation_percent}%"},
            "remediation": {"per_day": self.faults, "per_node_per_week": 10},
        }

    @property
    def most_in_remediation(self):
        return max(1, self.nodes * self.remediation_percent // 100)

    @property
    def our_share(self):
        """Of the time from a fault to service."""
        return self.slack * 10

    @property
    def most_in_repair(self):
        return math.ceil(self.nodes * self.repair_percent / 100)

    @property
    def most_in_quarantine(self):
        return max(1, self.nodes * self.quarantine_percent // 100)

    @property
    def to_find_darkness(self):
        """One check that sees it, the time that a short failure may last, and two checks that
        agree.
        """
        return self.slack * (DetectionConfig().settle_time + 5 * self.interval)

    @property
    def to_find_a_gpu_fault(self):
        """An agent reports at once, but a new watch needs one sweep to reach it."""
        return self.slack * 3 * self.interval

    @property
    def to_find_degradation(self):
        """A sweep that shows it, and the soak's next look at the report."""
        return self.to_find_a_gpu_fault + self.slack * 2 * self.interval

    @property
    def to_settle(self):
        """A new watch waits for the old lease to end, and sweeps."""
        return _LEASE + self.interval

    @property
    def to_act(self):
        return self.slack * self.action_time
