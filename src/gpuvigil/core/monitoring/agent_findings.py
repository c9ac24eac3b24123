"""What an agent's report adds to the diagnosis of its node."""

import shlex
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuvigil.core.model.agent_report import (
    AgentReport,
    AgentUnreachable,
    DriverState,
    Health,
    ReceivedReport,
    Unknown,
    UnknownCause,
)
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Exporter, Node, State, Unavailability
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.text import span

LONGEST_PAUSE = 3600.0

_SYMPTOMS = (Code.EXPORTER_EMPTY, Code.EXPORTER_FROZEN, Code.GPU_MISSING, Code.FIELD_MISSING)
_NO_RESTART = "The agent renews its own NVML session, so no restart of it helps."
_DRIVER_REMEDIES = {
    DriverState.ABSENT: "See why the driver did not load: `sudo dmesg | grep -i nvrm`.",
    DriverState.NO_LIBRARY: "Mount the driver's root, and name it with `--driver-root`.",
    DriverState.MISMATCH: "Reboot the node to load the new module. If the library was injected "
    "into the agent's container, make a new container.",
    DriverState.FAILED: "If `nvidia-smi -L` works on the host, the agent has lost its access to "
    "the devices: make a new container.",
}
_UNKNOWN_REMEDIES: dict[str, str] = {
    UnknownCause.LOG_UNREAD: "Run it as root or in a privileged container, or name a log that it "
    "can read: the agent's `--kernel-log`, or the health check's `kernel_log`.",
    UnknownCause.STATE_UNSAVED: "Make its state folder writable, or free space on its disk.",
}
NO_AGENT = Finding(
    Code.AGENT_UNHEARD,
    "no agent runs on this node, so --quarantine sees none of its XIDs",
    "Run `gpuvigil agent` there. On Kubernetes, compare the node's labels with the chart's "
    "`agent.nodes`. Elsewhere, give `--agent-port` if it runs beside the exporter.",
)


def informed(node: Node, received: ReceivedReport, is_exporter: bool) -> Node:
    """The node, with what only its agent knows."""
    report, driver = received.report, received.report.driver
    if node.unavailable or not (received.trusted or is_exporter):
        return node
    if node.agent and node.agent.only_sign_of_gpus and report.expected == 0 and not report.gpus:
        unavailable = Unavailability(State.EXCLUDED, "its agent finds no NVIDIA GPU on the PCI bus")
        return node if node.expected else replace(node, unavailable=unavailable, source=None)
    node = with_count(node, report.expected or 0)
    if is_exporter and isinstance(node.source, Exporter):
        node = replace(node, source=replace(node.source, collect_interval=report.interval))

    if driver.state is DriverState.PAUSED:
        return _paused(node, report)
    if driver.state is DriverState.READY and received.trusted:
        return _with_driver_up(node)
    if driver.state is DriverState.STARTING and is_exporter:
        return replace(node, starting=node.starting or "its agent is taking its first sample")
    # Beside an exporter, the other states can be the fault of the agent's own container.
    if driver.state is DriverState.ABSENT or (is_exporter and driver.state in _DRIVER_REMEDIES):
        remedy = f"{_DRIVER_REMEDIES[driver.state]} The agent picks the GPUs up by itself."
        cause = Finding(Code.DRIVER_NOT_READY, f"the agent says: {driver.detail}", remedy)
        return replace(node, suspects=(cause, *_without_driver(node.suspects)))
    return node


def healthy_gpus(received: ReceivedReport | None) -> frozenset[str]:
    gpus = received.report.gpus if received and received.trusted else ()
    return frozenset(gpu.uuid for gpu in gpus if gpu.is_healthy)


def explains_absence(report: AgentReport) -> bool:
    """Whether a GPU that its page lacks is no hiccup, so that nobody need wait and see."""
    if report.driver.state is DriverState.READY:
        return any(gpu.health is not Health.RESPONDING for gpu in report.gpus)
    return report.driver.state is not DriverState.STARTING


def as_agents_symptom(finding: Finding, report: AgentReport, node: Node) -> Finding:
    """The same symptom, of a page that no hostengine is behind."""
    if finding.code not in _SYMPTOMS:
        return finding
    look = remedies.numbered(
        _NO_RESTART,
        node.runbook,
        f"See whether the driver answers: `{node.runbook.ask_driver}`",
        "If it hangs or lacks a GPU, drain the node and look for Xid lines in its kernel log.",
    )
    if finding.code is Code.EXPORTER_EMPTY and report.driver.state is DriverState.HUNG:
        return Finding(Code.EXPORTER_HUNG, f"the agent says: {report.driver.detail}", look)
    said = [
        f"{gpu.pci or gpu.index} is {gpu.health} ({gpu.detail})"
        for gpu in report.gpus
        if gpu.health is not Health.RESPONDING and gpu.detail and finding.gpu in (None, gpu.uuid)
    ]
    evidence = f"{finding.evidence}; the agent says that {said[0]}" if said else finding.evidence
    return replace(finding, evidence=evidence, remedy=look)


def unheard(reason: str) -> Finding:
    remedy = "Until it is heard, no fault is seen here. Check its log, its port and the key."
    return Finding(Code.AGENT_UNHEARD, reason, remedy)


def finding_of_unknown(unknown: Unknown, node: str) -> Finding:
    accept = (
        "Look for XIDs in the node's journal: `sudo journalctl -k | gpuvigil xid -`. A reboot or a "
        "new load of the driver ends this. If the GPUs are healthy, tell the watch so: "
        f"`{shlex.join(['gpuvigil', 'release', node])}`"
    )
    remedy = _UNKNOWN_REMEDIES.get(unknown.cause, accept)
    where = f"the GPU at {unknown.pci}: " if unknown.pci else ""
    return Finding(Code.FAULTS_UNKNOWN, where + unknown.detail, remedy, unknown.gpu or None)


def notes(agent_answer: ReceivedReport | AgentUnreachable) -> Iterator[Finding]:
    if isinstance(agent_answer, AgentUnreachable):
        yield unheard(agent_answer.reason)
        return
    for seen in agent_answer.report.gpu_events:
        remedy = "Nothing, unless it keeps coming."
        if seen.harmless_xid is not None:
            remedy += f" `gpuvigil xid {seen.harmless_xid}` explains it."
        yield Finding(Code.XID_SEEN, seen.detail, remedy, seen.gpu or None)


def with_count(node: Node, on_bus: int) -> Node:
    if node.count_is_stated or node.partly_hidden:
        return node
    if on_bus > (node.expected or 0) or (on_bus and node.expected_may_be_shares):
        source = "the PCI bus, as its agent sees it"
        return replace(node, expected=on_bus, expected_from=source, expected_may_be_shares=False)
    return node


def _paused(node: Node, report: AgentReport) -> Node:
    reason, age = f"maintenance ({report.driver.detail})", report.time - report.driver.since
    blocker = node.restart_targets.blocker or Refusal(SkipReason.PAUSED, f"it is in {reason}")
    node = replace(node, restart_targets=replace(node.restart_targets, blocker=blocker))
    if age <= LONGEST_PAUSE:
        return replace(node, starting=reason)
    remedy = "If the maintenance is over, end it on that node: `gpuvigil resume`"
    overlong = Finding(Code.PAUSED_TOO_LONG, f"{reason} has lasted for {span(age)}", remedy)
    return replace(node, suspects=(overlong, *node.suspects))


def _with_driver_up(node: Node) -> Node:
    restart_targets = node.restart_targets
    if restart_targets.blocker and restart_targets.blocker.why is SkipReason.DRIVER:
        restart_targets = replace(restart_targets, blocker=None)
    return replace(node, suspects=_without_driver(node.suspects), restart_targets=restart_targets)


def _without_driver(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(it for it in findings if it.code is not Code.DRIVER_NOT_READY)
