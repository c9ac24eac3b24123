"""The state machine of a remediation, from its drain to its end."""

from enum import Enum, auto

from msgspec import Struct, field
from msgspec.structs import replace

from gpuvigil.core.health.fault_names import described
from gpuvigil.core.model.ledger import DAY, WEEK, Ledger
from gpuvigil.core.model.remediation import Remediation, Step, Wait
from gpuvigil.core.remediation.observation import NodeObservation
from gpuvigil.core.text import clipped, span

TAKEN_OVER = "person"
"""As `Wait.what`, a person has the node. That ends a remediation that has begun."""
PASSED = "passed"

_MOST_RESET = 16
_RECOVERY = Wait("recovery", "its agent does not report all GPUs as recovered and healthy yet")
_NO_FAULT = Wait("recovery", "it shows no fault now, but has not recovered either")


class RemediationConfig(Struct, frozen=True):
    enabled: bool = field(name="remediate", default=False)
    drain_command: str | None = None
    reset_command: str | None = None
    reboot_command: str | None = None
    test_command: str | None = None
    drain_timeout: float = DAY
    reset_timeout: float = 300.0
    reboot_timeout: float = 1800.0

    @property
    def commands(self) -> tuple[str, ...]:
        """The options that are given, of those that keep a node from a reboot or from service."""
        texts = {"--drain-command": self.drain_command, "--test-command": self.test_command}
        return tuple(option for option, text in texts.items() if text)

    def timeout_of(self, step: Step) -> float:
        return {
            Step.DRAINING: self.drain_timeout,
            Step.RESETTING: self.reset_timeout,
            Step.REBOOTING: self.reboot_timeout,
            # After a reboot, the driver and the links can need as long again.
            Step.TESTING: self.reboot_timeout,
        }.get(step, WEEK)


class State(Enum):
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class Progress(Struct, frozen=True):
    """What the platform says about the current step."""

    state: State
    wait: Wait = Wait()


SUCCEEDED = Progress(State.SUCCEEDED)


def running(what: str, detail: str) -> Progress:
    return Progress(State.RUNNING, Wait(what, clipped(detail, 400)))


def failed(detail: str) -> Progress:
    return Progress(State.FAILED, Wait("failed", clipped(detail, 400)))


class Machine(Struct, frozen=True):
    """Each method returns the remediation as it must be stored before anything else is done."""

    config: RemediationConfig
    now: float

    def begin(self, it: Remediation, seen: NodeObservation) -> Remediation:
        it = replace(it, began=self.now, boot=seen.boot, commands=self.config.commands)
        return self.enter(it, Step.DRAINING)

    def enter(self, it: Remediation, step: Step, what: str = "", detail: str = "") -> Remediation:
        is_untested = step is not Step.DONE and (
            it.is_untested or step in (Step.RESETTING, Step.REBOOTING, Step.TESTING)
        )
        return replace(
            it,
            step=step,
            since=self.now,
            deadline=self.now + self.config.timeout_of(step),
            wait=Wait(what, detail),
            issued=False,
            is_untested=is_untested,
        )

    def advance(
        self, it: Remediation, seen: NodeObservation, progress: Progress | None = None
    ) -> Remediation:
        """Without `progress`, only what is seen of the node and the deadline move it."""
        if seen.blocker and seen.blocker.what == TAKEN_OVER:
            detail = f"a person has taken the node over: {seen.blocker.detail}"
            return self.enter(it, Step.NEEDS_PERSON, TAKEN_OVER, detail)
        if moved := self._by_the_node(it, seen) or (progress and self._by(progress, it, seen)):
            return moved
        if self.now > it.deadline:
            return self.expire(it)
        wait = progress.wait if progress else blocker_of(it, seen)
        return replace(it, wait=wait or it.wait)

    def expire(self, it: Remediation) -> Remediation:
        took = span(it.deadline - it.since)
        if it.step is Step.RESETTING and it.issued:
            return self.enter(it, Step.REBOOTING, detail=f"the reset did not succeed within {took}")
        detail = f"{it.step} did not end within {took}: {it.wait.detail}".removesuffix(": ")
        return self.enter(it, Step.NEEDS_PERSON, "deadline", detail)

    def _by_the_node(self, it: Remediation, seen: NodeObservation) -> Remediation | None:
        if it.step is Step.DRAINING or not seen.boot:
            return None
        if seen.boot != it.boot and not it.has_rebooted:
            it = replace(it, has_rebooted=True)
            return self.enter(it, Step.TESTING, detail="the node has rebooted")
        if it.step is Step.TESTING:
            return self._unless_recovered(it, seen)
        if it.issued:
            return None
        if seen.is_recovered:
            return self.enter(it, Step.TESTING, detail="it has recovered by itself")
        if why := seen.forbidden or ("" if it.by_person else seen.incurable):
            return self.enter(it, Step.NEEDS_PERSON, "fault", why)
        return None

    def _unless_recovered(self, it: Remediation, seen: NodeObservation) -> Remediation | None:
        # A failed check gets until the deadline, because links need time to train.
        back = [
            fault
            for fault in seen.faults
            if not fault.check and (it.has_rebooted or fault.id not in it.faults)
        ]
        if back and (it.has_rebooted or it.issued):
            return self.enter(
                it, Step.NEEDS_PERSON, "fault", f"it failed again: {described(back[0])}"
            )
        is_late = not seen.is_recovered and self.now - it.since > self.config.reset_timeout
        if (back or is_late) and not (it.has_rebooted or it.issued):
            return self.enter(it, Step.REBOOTING, detail="it has not recovered without a reboot")
        return None

    def _by(self, progress: Progress, it: Remediation, seen: NodeObservation) -> Remediation | None:
        match it.step, progress.state:
            case Step.DRAINING, State.SUCCEEDED if seen.is_recovered or seen.boot != it.boot:
                it = replace(it, has_rebooted=seen.boot != it.boot)
                return self.enter(it, Step.TESTING, detail="it needs no reset or reboot any more")
            case Step.DRAINING, State.SUCCEEDED if self.config.reset_command and seen.can_be_reset:
                ids, gpus = zip(*((each.id, each.gpu) for each in seen.faults), strict=True)
                return self.enter(replace(it, faults=ids, to_reset=gpus), Step.RESETTING)
            case Step.DRAINING, State.SUCCEEDED:
                return self.enter(it, Step.REBOOTING)
            case Step.RESETTING, State.SUCCEEDED:
                return self.enter(it, Step.TESTING, "reset", "the reset succeeded")
            case Step.RESETTING, State.FAILED:
                return self.enter(it, Step.REBOOTING, detail=progress.wait.detail)
            case Step.TESTING, State.SUCCEEDED:
                return self.enter(it, Step.DONE, PASSED, "it has passed its test")
            case _, State.FAILED:
                return self.enter(it, Step.NEEDS_PERSON, "failed", progress.wait.detail)
        return None


def blocker_of(it: Remediation, seen: NodeObservation) -> Wait | None:
    """Return why the platform must not be asked to go on with the step."""
    if it.step is Step.REBOOTING and it.issued and seen.blocker:
        return Wait("boot", "its agent has not reported a new boot ID yet")
    is_in_doubt = not (seen.faults or seen.is_recovered or it.by_person) and seen.boot == it.boot
    if it.step is Step.DRAINING and is_in_doubt:
        return seen.blocker or _NO_FAULT
    is_early = it.step is Step.TESTING and not seen.is_recovered
    return seen.blocker or (_RECOVERY if is_early else None)


def plan_of(seen: NodeObservation, config: RemediationConfig) -> str:
    fix = "reset the GPU" if config.reset_command and seen.can_be_reset else "reboot it"
    return f"drain the node, {fix}, test it, and return it to service"


def with_step(ledger: Ledger, before: Remediation, after: Remediation) -> Ledger | None:
    """Return None if another process has changed the remediation meanwhile."""
    if before not in ledger.remediations:
        return None
    if before.step is Step.RESETTING and after.wait.what == "reset":
        ids = (*ledger.reset.get(before.node, ()), *before.faults)[-_MOST_RESET:]
        ledger = replace(ledger, reset=ledger.reset | {before.node: ids})
    remediations = tuple(after if it == before else it for it in ledger.remediations)
    return replace(ledger, remediations=remediations)
