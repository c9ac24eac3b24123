"""Says what has changed in the remediations, for the log, the Events and the history."""

from collections.abc import Iterator, Sequence

from gpuvigil.core.health.fault_names import bundle_command, release_command
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.remediation import Remediation, Step

_DOING = {
    Step.WAITING: "the remediation waits",
    Step.DRAINING: "emptying the node",
    Step.RESETTING: "resetting the GPU",
    Step.REBOOTING: "rebooting the node",
    Step.TESTING: "testing the node",
    Step.DONE: "the remediation is done",
    Step.NEEDS_PERSON: "a person is needed",
}


def described(it: Remediation) -> str:
    return f"{_DOING[it.step]}: {it.wait.detail}".removesuffix(": ")


def advice(it: Remediation, flags: Sequence[str]) -> str:
    """Say what a person does about a node that needs one."""
    text = f"For the vendor's ticket, run `{bundle_command(it.node, flags)}`"
    if it.is_untested:
        release = release_command(it.node, None, flags)
        text += f". It stays out of service until you run `{release}`, or `gpuvigil remediate`"
    return text


def remediation_events(
    before: Sequence[Remediation], after: Sequence[Remediation], flags: Sequence[str]
) -> Iterator[Event]:
    known = {it.id: it for it in before}
    for it in after:
        old, detail = known.get(it.id), described(it)
        if not old or old.step is not it.step:
            detail += f". {advice(it, flags)}" if it.step is Step.NEEDS_PERSON else ""
            yield Event(EventType.ACTED, it.node, it.code, detail, it.step)
        elif old.wait != it.wait and it.wait.detail:
            yield Event(EventType.WAITING, it.node, it.code, detail)
