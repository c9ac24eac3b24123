"""What can be restarted on a node, and the reasons not to restart it."""

from enum import StrEnum

from msgspec import Struct


class Role(StrEnum):
    EXPORTER = "exporter"
    HOSTENGINE = "hostengine"
    DRIVER = "driver"
    AGENT = "agent"


class SkipReason(StrEnum):
    """The reasons for not acting. They are values of a metric label, so keep them few."""

    HANDS_OFF = "hands-off"
    SWITCHED_OFF = "switched-off"
    PAUSED = "paused"
    FAULTY = "faulty"
    MANAGED = "managed"
    NOT_OURS = "not-restartable"
    DRIVER = "driver-not-ready"
    UNCONFIRMED = "no-witness"
    TRIED_ONCE = "tried-once"
    NODE_BUDGET = "node-budget"
    HOURLY_BUDGET = "hourly-budget"
    QUARANTINE_BUDGET = "quarantine-budget"
    POLICY = "policy"
    BUSY = "busy"
    OUTAGE = "outage"
    LEDGER = "ledger"
    NO_ACCESS = "no-access"


class Refusal(Struct, frozen=True):
    why: SkipReason
    detail: str


AGENT_NEEDS_NO_RESTART = Refusal(
    SkipReason.NOT_OURS, "its exporter is the gpuvigil agent, which needs no restart"
)


class Component(Struct, frozen=True):
    """A pod, a systemd unit, or whatever the user's command restarts."""

    role: Role
    name: str
    identity: str | None = None
    """Changes with a restart, so that repeating a restart request is safe. None if unknown."""


class RestartTargets(Struct, frozen=True):
    components: tuple[Component, ...] = ()
    """The components that we may restart."""
    running: frozenset[Role] = frozenset()
    hostengine_is_separate: bool = False
    """Restarting the exporter does not restart the hostengine."""
    blocker: Refusal | None = None
    run: str = ""
    """Changes with each start of the exporter's process."""
    version: str = ""
    """Changes with the exporter's version or settings."""
    memory_limit: float | None = None

    def component(self, role: Role) -> Component | None:
        return next((component for component in self.components if component.role is role), None)
