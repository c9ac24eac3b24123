"""Combines the ledger, our marks and a watch's status into what `gpuvigil status` shows."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.errors import no_such
from gpuvigil.core.health.fault_names import bundle_command, release_command
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.findings import needs_action
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.remediation import Remediation, Step
from gpuvigil.core.model.status import FaultStatus, NodeStatus, WatchStatus
from gpuvigil.core.monitoring.remedies import up_to_a_command
from gpuvigil.core.remediation.remediation_events import advice
from gpuvigil.core.text import counted, natural_order, span


class Overview(Struct, frozen=True, dict=True):
    """Everything that is stored about a fleet. `now` is on the ledger's clock."""

    ledger: Ledger
    now: float
    watch: WatchStatus | None = None
    marks: Mapping[str, Sequence[str]] = {}
    left_alone: Mapping[str, str] = {}
    """Why no mark is changed, such as an administrator's own reason for a drain."""
    switched_off: str | None = None
    platform_nodes: Collection[str] = ()
    flags: tuple[str, ...] = ()
    """The flags that make another command find this ledger."""

    @cached_property
    def remediations(self) -> dict[str, Remediation]:
        return self.ledger.current_remediations()

    @property
    def age(self) -> float | None:
        return max(0, self.now - self.watch.time) if self.watch else None

    @property
    def is_stale(self) -> bool:
        return self.watch is not None and self.watch.is_stale(self.now)

    def resolve(self, name: str) -> str:
        """Return the node with this name or host name. Raises InputError."""
        ledger, watch = self.ledger, self.watch
        names = {*ledger.counts, *ledger.released, *ledger.quarantines, *self.marks}
        names |= {*self.platform_nodes, *(attempt.node for attempt in ledger.attempts)}
        if name in (names := names | (watch.names if watch else set())):
            return name
        hosts = [it.name for it in watch.nodes if it.host == name] if watch else []
        if len(hosts) == 1:
            return hosts[0]
        raise no_such("node", name, names, "`gpuvigil audit` lists the nodes.")

    def nodes(self, only: str | None = None) -> list[NodeStatus]:
        """Return the nodes that need attention, or the one that is asked for."""
        watched = {it.name: it for it in self.watch.nodes} if self.watch else {}
        others = self.watch.others.items() if self.watch else ()
        states = {name: state for state, names in others for name in names}
        stored = sorted(
            {*self.ledger.quarantines, *self.marks, *self.left_alone}, key=natural_order
        )
        return [
            self._with_ledger(watched.get(name) or NodeStatus(name, states.get(name, "")))
            for name in ([only] if only else dict.fromkeys((*watched, *stored)))
        ]

    def is_held(self, node: NodeStatus, it: FaultStatus) -> bool:
        held = self.ledger.quarantines.get(node.name)
        return bool(held and held.holds(it.fault.device_key)) and not it.released

    def is_recurring(self, node: NodeStatus, it: FaultStatus) -> bool:
        return self.is_held(node, it) and self.ledger.quarantines[node.name].is_recurring(it.fault)

    def hold_left(self, it: FaultStatus) -> float | None:
        """Return the seconds left of the hold, or None if it has not begun."""
        if it.healthy_since is None or not self.watch:
            return None
        now = self.watch.time if self.is_stale else self.now
        return max(0, self.watch.hold - (now - it.healthy_since))

    def recovery(self, node: NodeStatus, it: FaultStatus) -> str:
        """Say how far the GPU is on its way back to service."""
        evidence, left = it.fault.recovery_evidence, self.hold_left(it)
        if it.released:
            return "a person has released it, but it has not recovered"
        if not evidence and it.fault.check:
            words = f"the check {it.fault.check} has not passed since"
        elif not evidence:
            words = "no reboot, driver reload or new GPU has been seen"
        elif left is None:
            words = f"{evidence}, but the GPU has not been seen healthy since"
        else:
            words = f"{evidence}, and the GPU is healthy"
        if self.is_recurring(node, it):
            return f"{words}; it is the third fault in a week, so only a release ends it"
        return words if left is None else f"{words}; {span(left)} of the hold is left"

    def why_no_mark(self, node: NodeStatus) -> str:
        if why := self.switched_off or self.left_alone.get(node.name):
            return why
        if self.watch and not self.watch.quarantine:
            return "the watch runs without --quarantine"
        if node.refusal not in ("", "faulty"):
            return node.refusal_detail
        if all(it.released for it in node.faults):
            return "it was released" if node.faults else "no trusted agent reports this fault"
        if all(it.healthy_since is not None or it.released for it in node.faults):
            return "the GPU has recovered"
        return "no watch has placed one yet"

    def next_step(self, node: NodeStatus) -> tuple[str, str | None]:
        """Return what to do next, and its command if it has one."""
        active = [it for it in node.faults if not it.released]
        if step := self._remediation_step(node.name):
            return step
        if recurring := [it for it in active if self.is_recurring(node, it)]:
            command = release_command(node.name, recurring[0].fault, self.flags)
            return f"Have the GPU checked or replaced. Then run `{command}`", command
        if active and all(it.healthy_since is not None for it in active):
            hold = max(self.hold_left(it) or 0 for it in active)
            return f"Nothing to do. If it stays healthy, this ends in {span(hold)}.", None
        if any(it.node == node.name for it in self.ledger.open_attempts):
            return "Nothing to do. A repair is running.", None
        for finding in node.findings:
            if needs_action(finding.remedy):
                return up_to_a_command(finding.remedy)
        for check in node.checks:
            if check.severity == Severity.DEGRADED:
                return up_to_a_command(check.remedy)
        if active:
            command = release_command(node.name, None, self.flags)
            faults = counted(len(active), "fault")
            return f"Fix the GPU. If its {faults} should be ignored, run `{command}`", None
        return "", None

    def _remediation_step(self, node: str) -> tuple[str, str | None] | None:
        it = self.remediations.get(node)
        if it and it.step is Step.NEEDS_PERSON:
            return advice(it, self.flags), bundle_command(node, self.flags)
        if it and it.is_running and self.now < it.deadline and not self.is_stale:
            left = span(it.deadline - self.now)
            return f"Nothing to do. If this step does not end in {left}, a person is asked.", None
        return None

    def _with_ledger(self, node: NodeStatus) -> NodeStatus:
        """The ledger can be newer than the watch's status, and has faults that it lacks."""
        closed = self.ledger.closed.get(node.name, ())
        faults = {
            it.fault.device_key: it
            for it in node.faults
            if not (it.fault.id in closed and it.healthy_since is not None)
        }
        faults |= {
            key: replace(it, released=True) for key, it in faults.items() if it.fault.id in closed
        }
        for fault in self.ledger.held(node.name):
            faults.setdefault(fault.device_key, FaultStatus(fault))
        return replace(node, faults=tuple(faults.values()))
