"""How large a soak is, how it sets the watch, and what the watch then has to keep to."""

import math
from dataclasses import dataclass

from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.remediation.budget import Budget

ATTEMPTS_PER_NODE = Budget().max_attempts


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
    quarantine_percent: int = 7
    action_time: float = 120.0
    """With the wait for a place in the budget."""
    slack: float = 1.0
    """Stretches every promise, for a machine that is busy with other things."""

    @property
    def options(self):
        return [
            f"--interval={self.interval:g}s",
            f"--hold={self.hold:g}s",
            "--grace=3s",
            "--lease-duration=4s",
            f"--max-concurrent-percent={self.repair_percent}",
            f"--max-quarantine-percent={self.quarantine_percent}",
            f"--max-per-hour={self.nodes * ATTEMPTS_PER_NODE}",
            "--outage-percent=100",
        ]

    @property
    def most_in_repair(self):
        return math.ceil(self.nodes * self.repair_percent / 100)

    @property
    def most_in_quarantine(self):
        return max(1, self.nodes * self.quarantine_percent // 100)

    @property
    def to_find_darkness(self):
        """A look that sees it, the time that a hiccup may last, and two looks that agree."""
        return self.slack * (DetectionConfig().settle_time + 5 * self.interval)

    @property
    def to_find_a_gpu_fault(self):
        """An agent tells at once, but a watch that has just started has to come round to it."""
        return self.slack * 3 * self.interval

    @property
    def to_act(self):
        return self.slack * self.action_time
