"""Interprets Slurm's record of a node: its GPUs, its state, and who drained it."""

import re
import shlex
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from gpuvigil.core.errors import InputError
from gpuvigil.core.health.gpu_count import MOST_IN_A_HOST
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import (
    Exporter,
    Node,
    ReportedCount,
    Runbook,
    State,
    Unavailability,
)
from gpuvigil.core.model.restart_targets import Refusal, RestartTargets, SkipReason
from gpuvigil.core.text import clipped
from gpuvigil.formats.address import agent_beside, exporter_url
from gpuvigil.formats.slurm.drain_reason import Drain, read_reason
from gpuvigil.formats.slurm.nodes import SlurmNode
from gpuvigil.platforms.direct import NO_COMMAND, TargetDefaults

_UNAVAILABLE = {
    "FUTURE": (State.EXCLUDED, "a future node"),
    "POWERED_DOWN": (State.EXCLUDED, "powered down"),
    "POWERING_DOWN": (State.EXCLUDED, "powering down"),
    "POWERING_UP": (State.PAUSED, "powering up"),
    "REBOOT_ISSUED": (State.PAUSED, "rebooting"),
    "DOWN": (State.DOWN, "down"),
    "NOT_RESPONDING": (State.DOWN, "not responding"),
}
_TOO_LITTLE = re.compile(
    r"gres/\S+ count (?:reported lower than configured|too low)"
    r"|Low (?:RealMemory|CPUs|TmpDisk|socket\*core\*thread count)"
)


class NodeDefaults(TargetDefaults, frozen=True):
    restart_targets: RestartTargets = NO_COMMAND


def gpu_nodes(records: Iterable[SlurmNode], remembered: Collection[str] = ()) -> list[SlurmNode]:
    return [it for it in records if it.gres.has_gpus or it.name in remembered]


def machine_of(record: SlurmNode) -> str:
    return record.host or "slurm"


def our_drain(record: SlurmNode) -> Drain | None:
    """Return our drain of the node, if any. A node in service can still have an old reason."""
    is_held = "DRAIN" in record.state or went_down_by_itself(record)
    return read_reason(record.reason) if is_held else None


def went_down_by_itself(record: SlurmNode) -> bool:
    """Return whether Slurm set a node DOWN that we had drained, as it does in a power cycle.

    A person cannot do that without giving a new reason.
    """
    if "DOWN" not in record.state or not (drain := read_reason(record.reason)):
        return False
    was_away = record.restarted_after_reason or "NOT_RESPONDING" in record.state
    return was_away or bool(drain.slurms_suffix)


def is_out_of_service(record: SlurmNode) -> bool:
    return not record.state.isdisjoint({"DRAIN", "DOWN", "FAIL"})


def others_reason(record: SlurmNode) -> str:
    """Return the reason if someone else has taken the node out of service, else ""."""
    is_theirs = is_out_of_service(record) and not read_reason(record.reason)
    return clipped(record.reason or "no reason") if is_theirs else ""


def has_reason_from_registration(record: SlurmNode) -> bool:
    """Return whether Slurm replaced the reason because the node registered too few resources.

    Slurm does this from version 23.02.
    """
    return "DRAIN" in record.state and bool(_TOO_LITTLE.match(record.reason))


def unavailability_of(record: SlurmNode) -> Unavailability | None:
    # After a reboot that outlasts ResumeTimeout, a node that we drained stays DOWN until we resume
    # it. For that, we have to see that it has recovered.
    flags = record.state - {"DOWN"} if went_down_by_itself(record) else record.state
    for flag, (state, words) in _UNAVAILABLE.items():
        if flag in flags:
            why = f" ({clipped(record.reason, 120)})" if record.reason else ""
            return Unavailability(state, f"{words} in Slurm{why}")
    return None


def slurm_runbook(name: str) -> Runbook:
    node = shlex.quote(name)
    return Runbook(
        stop_work="If the node is not drained, drain it. Wait until no job runs on it: `squeue "
        f"--nodelist={node}`",
        reboot_steps=(f"Let Slurm reboot it when its jobs end: `scontrol reboot ASAP {node}`",),
    )


def node_of(record: SlurmNode, settings: NodeDefaults) -> Node:
    """Return the node, with its exporter at the node's own address."""
    node = _counted(
        Node(
            record.name,
            machine=machine_of(record),
            commands=slurm_runbook(record.name),
            partitions=record.partitions,
        ),
        record,
        settings.gpus,
    )
    if unavailable := unavailability_of(record):
        return replace(node, unavailable=unavailable)
    try:
        url = exporter_url(record.address, settings.scheme, settings.port)
    except InputError as error:
        remedy = "Correct the node's NodeAddr in slurm.conf."
        return replace(node, findings=(Finding(Code.NO_ACCESS, str(error), remedy),))
    return replace(
        node,
        source=Exporter(url),
        agent=agent_beside(url, settings.agent_port),
        restart_targets=_with_blocker(settings.restart_targets, record),
    )


def on_its_host(own: Node, record: SlurmNode, host: Node) -> Node:
    """Return the Kubernetes node that a Slurm node runs on, under the Slurm node's name."""
    if own.unavailable:
        return replace(own, labels=host.labels)
    restart_targets = _with_blocker(host.restart_targets, record)
    # Draining the Kubernetes node would stop slurmd, and so its jobs.
    wait = own.runbook.stop_work
    runbook = replace(host.runbook, stop_work=wait, reboot_steps=(wait, *host.runbook.reboot_steps))
    node = replace(
        host,
        name=own.name,
        machine=own.machine,
        restart_targets=restart_targets,
        commands=runbook,
        partitions=own.partitions,
    )
    if own.expected_may_be_shares or (own.expected or 0) <= (host.expected or 0):
        return node
    return replace(node, expected=own.expected, expected_from=own.expected_from)


def _counted(node: Node, record: SlurmNode, stated: int | None) -> Node:
    gres = record.gres
    if stated:
        return replace(node, expected=stated, expected_from="--expect-gpus", count_is_stated=True)
    if gres.mig_devices:
        return replace(
            node, higher_count=ReportedCount(gres.gpus + 1, "Slurm's GRES takes at least")
        )
    if not gres.gpus:
        return node
    doubt = gres.gpus > MOST_IN_A_HOST
    return replace(
        node, expected=gres.gpus, expected_from="Slurm's GRES", expected_may_be_shares=doubt
    )


def _with_blocker(restart_targets: RestartTargets, record: SlurmNode) -> RestartTargets:
    """Forbid restarts on a node that someone else drained: they may be upgrading its driver."""
    if reason := others_reason(record):
        return replace(
            restart_targets, blocker=Refusal(SkipReason.PAUSED, f"someone has drained it: {reason}")
        )
    if "MAINTENANCE" in record.state:
        return replace(
            restart_targets, blocker=Refusal(SkipReason.PAUSED, "it is reserved for maintenance")
        )
    return restart_targets
