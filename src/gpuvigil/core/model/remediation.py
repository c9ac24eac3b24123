"""A remediation: one node's way from quarantine back to service. A stored format, in the ledger."""

from enum import StrEnum

from msgspec import Struct


class Step(StrEnum):
    WAITING = "waiting"
    DRAINING = "draining"
    RESETTING = "resetting"
    REBOOTING = "rebooting"
    TESTING = "testing"
    DONE = "done"
    NEEDS_PERSON = "needs-person"


RUNNING = (Step.DRAINING, Step.RESETTING, Step.REBOOTING, Step.TESTING)


class Wait(Struct, frozen=True, array_like=True):
    """What a step waits for, or why a remediation has ended."""

    what: str = ""
    """One word. It is a metric's label, so it names no workload."""
    detail: str = ""


class Remediation(Struct, frozen=True, omit_defaults=True):
    """Times are Unix timestamps from the ledger's clock."""

    id: str
    node: str
    code: str
    gpu: str
    """That of its most severe fault. Empty for the whole node."""
    faults: tuple[str, ...]
    """The ids of the faults that it is about."""
    failed_at: float
    created: float
    step: Step
    since: float
    deadline: float
    wait: Wait = Wait()
    by_person: bool = False
    began: float | None = None
    """When the drain began. From then on, it counts in the budgets."""
    boot: str = ""
    """The node's boot ID at that time."""
    to_reset: tuple[str, ...] = ()
    """The UUIDs of the GPUs for the step `resetting`."""
    issued: bool = False
    """The reset, reboot or test of this step was requested, or was about to be."""
    has_rebooted: bool = False
    commands: tuple[str, ...] = ()
    """The options with the site's commands that it began with."""
    is_untested: bool = False
    """It has gone past the drain, and has not passed its test."""

    @property
    def is_running(self) -> bool:
        return self.step in RUNNING

    @property
    def keeps_out(self) -> bool:
        """Whether the node's marks stay, even if its faults have recovered."""
        return self.is_running or (self.step is Step.NEEDS_PERSON and self.is_untested)
