"""What can be restarted on a node, and what forbids it."""

from enum import StrEnum

from msgspec import Struct


class Role(StrEnum):
    EXPORTER = "exporter"
    HOSTENGINE = "hostengine"
    DRIVER = "driver"
    AGENT = "agent"


class Why(StrEnum):
    """Each reason for not acting. These are label values of a metric, so there are few."""

    HANDS_OFF = "hands-off"
    SWITCHED_OFF = "switched-off"
    PAUSED = "paused"
    FAULTY = "faulty"
    MANAGED = "managed"
    NOT_OURS = "not-restartable"
    DRIVER = "driver-not-ready"
    NO_WITNESS = "no-witness"
    TRIED_ONCE = "tried-once"
    NODE_BUDGET = "node-budget"
    HOURLY_BUDGET = "hourly-budget"
    QUARANTINE_BUDGET = "quarantine-budget"
    BUSY = "busy"
    OUTAGE = "outage"
    LEDGER = "ledger"
    NO_ACCESS = "no-access"


class Refusal(Struct, frozen=True):
    why: Why
    detail: str


AGENT_NEEDS_NO_RESTART = Refusal(Why.NOT_OURS, "its exporter is our agent, which mends itself")


class Unit(Struct, frozen=True):
    """A pod, a systemd unit, or whatever the user's command restarts."""

    role: Role
    name: str
    identity: str | None = None
    """Differs after a restart, which is what makes one safe to ask for twice. None if unknown."""


class Controls(Struct, frozen=True):
    units: tuple[Unit, ...] = ()
    """Those that we may restart, as they are now."""
    running: frozenset[Role] = frozenset()
    engine_is_apart: bool = False
    """Restarting the exporter does not restart the hostengine."""
    veto: Refusal | None = None
    run: str = ""
    """Changes with each start of the exporter's process."""
    version: str = ""
    """Changes with the exporter's version or settings."""
    memory_limit: float | None = None

    def unit(self, role: Role) -> Unit | None:
        return next((unit for unit in self.units if unit.role is role), None)
