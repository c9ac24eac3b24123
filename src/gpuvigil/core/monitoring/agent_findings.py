"""Adds what an agent reports to the diagnosis of its node."""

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
from gpuvigil.core.model.inventory import (
    Exporter,
    Node,
    Runbook,
    State,
    Unavailability,
    all_passed_through,
)
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.model.scrape import AgentRows
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.text import span

LONGEST_PAUSE = 3600.0

_SYMPTOMS = (Code.EXPORTER_EMPTY, Code.EXPORTER_FROZEN, Code.GPU_MISSING, Code.FIELD_MISSING)
_NO_RESTART = "Restarting the agent does not help: it reopens NVML by itself."
_DRIVER_REMEDIES = {
    DriverState.ABSENT: "See why the driver did not load: `sudo dmesg | grep -i nvrm`.",
    DriverState.NO_LIBRARY: (
        "The agent cannot find libnvidia-ml.so.1. Mount the driver's root folder into its "
        "container, and give that path as `--driver-root`."
    ),
    DriverState.MISMATCH: (
        "The driver's library and its kernel module have different versions. If the agent runs "
        "in a container, delete its pod or container first. If that does not help, reboot the "
        "node."
    ),
    DriverState.FAILED: (
        "If `nvidia-smi -L` works on the host, the agent's container has lost access to the "
        "GPUs: delete its pod or container."
    ),
}
_UNKNOWN_REMEDIES: dict[str, str] = {
    UnknownCause.LOG_UNREAD: (
        "Run the agent as root or in a privileged container. Or give it a kernel log that it can "
        "read, with `--kernel-log` (`kernel_log` for the health check)."
    ),
    UnknownCause.STATE_UNSAVED: "Make the agent's state folder (`--state-dir`) writable, or free "
    "space on its disk.",
}
NO_AGENT = Finding(
    Code.AGENT_UNHEARD,
    "no agent runs on this node, so --quarantine cannot see its XIDs",
    "Start the agent on the node. On Kubernetes, set the chart's value `agent.enabled`, and give "
    "the node one of the labels in `agent.nodes`. On other hosts, start the unit gpuvigil-agent; "
    "if the agent runs beside another exporter, give the watch its port with `--agent-port`.",
)


def informed(node: Node, received: ReceivedReport, is_exporter: bool) -> Node:
    """Return the node, updated with its agent's GPU count, driver state and pause."""
    report, driver = received.report, received.report.driver
    if node.unavailable or not (received.trusted or is_exporter):
        return node
    if node.agent and node.agent.only_sign_of_gpus and report.expected == 0 and not report.gpus:
        unavailable = Unavailability(State.EXCLUDED, "its agent finds no NVIDIA GPU on the PCI bus")
        return node if node.expected else replace(node, unavailable=unavailable, source=None)
    if report.passed_through >= max(node.expected or 0, 1) and not (report.expected or report.gpus):
        return replace(node, unavailable=all_passed_through(report.passed_through), source=None)
    node = with_count(node, report.expected or 0)
    if is_exporter and isinstance(node.source, Exporter):
        node = replace(node, source=replace(node.source, collect_interval=report.interval))

    if driver.state is DriverState.PAUSED:
        return _paused(node, report)
    if driver.state is DriverState.READY and received.trusted:
        return _with_driver_up(node)
    if driver.state is DriverState.STARTING and is_exporter:
        return replace(node, starting=node.starting or "its agent is taking its first sample")
    # If another exporter runs, the other states can be problems of the agent's container only.
    if driver.state is DriverState.ABSENT or (is_exporter and driver.state in _DRIVER_REMEDIES):
        advice = _DRIVER_REMEDIES[driver.state].replace("sudo", node.runbook.as_root)
        remedy = f"{advice} When the driver works, the agent finds the GPUs by itself."
        cause = Finding(Code.DRIVER_NOT_READY, f"the agent says: {driver.detail}", remedy)
        return replace(node, suspects=(cause, *_without_driver(node.suspects)))
    return node


def healthy_gpus(received: ReceivedReport | None) -> frozenset[str]:
    gpus = received.report.gpus if received and received.trusted else ()
    return frozenset(gpu.uuid for gpu in gpus if gpu.is_healthy)


def explains_absence(report: AgentReport) -> bool:
    """Return whether the report explains a missing GPU, so that there is no need to wait."""
    if report.driver.state is DriverState.READY:
        return any(gpu.health is not Health.RESPONDING for gpu in report.gpus)
    return report.driver.state is not DriverState.STARTING


def as_agents_symptom(finding: Finding, report: AgentReport, node: Node) -> Finding:
    """Rewrite a symptom for a node whose exporter is the agent, which has no hostengine."""
    if finding.code not in _SYMPTOMS:
        return finding
    remedy = remedies.numbered(
        _NO_RESTART,
        node.runbook,
        f"See whether the driver answers: `{node.runbook.ask_driver}`",
        f"If it hangs or lacks a GPU, look for the cause: `{node.runbook.list_xids}`",
    )
    if finding.code is Code.EXPORTER_EMPTY and report.driver.state is DriverState.HUNG:
        return Finding(Code.EXPORTER_HUNG, f"the agent says: {report.driver.detail}", remedy)
    said = [
        f"{node.name_gpu(gpu.index, gpu.uuid, gpu.pci)} is {gpu.health}: {gpu.detail}"
        for gpu in report.gpus
        if gpu.health is not Health.RESPONDING and gpu.detail and finding.gpu in (None, gpu.uuid)
    ]
    evidence = f"{finding.evidence}; the agent says that {said[0]}" if said else finding.evidence
    return replace(finding, evidence=evidence, remedy=remedy)


def unheard(reason: str) -> Finding:
    remedy = (
        "GPU faults on this node are not seen until its agent answers. Read the agent's log. "
        "Check that its port is reachable, and that the agent and the watch have the same "
        "`--key-file`."
    )
    return Finding(Code.AGENT_UNHEARD, reason, remedy)


def finding_of_unknown(
    unknown: Unknown, report: AgentReport | AgentRows | None, node: Node, release: str
) -> Finding:
    accept = remedies.numbered(
        "The agent may have missed an XID. A reboot or a driver reload ends this finding.",
        node.runbook,
        f"Look for fatal XIDs: `{node.runbook.as_root} journalctl -k | gpuvigil xid -`",
        "If there is one, follow that command's advice. If there is none, run this where you run "
        f"`gpuvigil status`: `{release}`",
    )
    evidence = _with_gpu_name(unknown.detail, unknown.gpu, unknown.pci, report, node)
    remedy = _UNKNOWN_REMEDIES.get(unknown.cause, accept)
    return Finding(Code.FAULTS_UNKNOWN, evidence, remedy, unknown.gpu or None)


def policy_invalid(whose: str, error: str) -> Finding:
    return Finding(
        Code.POLICY_INVALID,
        f"{whose} keeps its last good policy: {error}",
        "Correct the policy file. It is reloaded when it changes. To check it first, run "
        "`gpuvigil policy FILE`",
    )


def notes(agent_answer: ReceivedReport | AgentUnreachable, node: Node) -> Iterator[Finding]:
    if isinstance(agent_answer, AgentUnreachable):
        yield unheard(agent_answer.reason)
        return
    report = agent_answer.report
    if report.policy_error:
        yield policy_invalid("the agent", report.policy_error)
    for seen in report.gpu_events:
        remedy = "Nothing to do: the agent sees no active fault from it. "
        remedy += "If it happens often, have the GPU checked."
        if seen.harmless_xid is not None:
            remedy += f" `gpuvigil xid {seen.harmless_xid}` explains it."
        detail = seen.detail.removeprefix(f"at {seen.pci}, ")
        evidence = _with_gpu_name(detail, seen.gpu, seen.pci, report, node)
        yield Finding(Code.XID_SEEN, evidence, remedy, seen.gpu or None)


def _with_gpu_name(
    text: str, uuid: str, pci: str, report: AgentReport | AgentRows | None, node: Node
) -> str:
    index = report.index_of(uuid, pci) if report else None
    return f"{node.name_gpu(index, uuid, pci)}: {text}" if uuid or pci else text


def as_agents_node(node: Node) -> Node:
    """Return the node with the commands for an exporter that is our agent."""
    own = node.commands
    if not isinstance(own, Runbook) or own.restart_exporter != Runbook().restart_exporter:
        return node
    runbook = replace(
        node.runbook,
        exporter_log="journalctl -u gpuvigil-agent -n 50",
        restart_exporter="sudo systemctl restart gpuvigil-agent",
        restart_hostengine=None,
    )
    return replace(node, commands=runbook)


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
    remedy = "If the maintenance is over, run this on the node: `gpuvigil resume`"
    overlong = Finding(Code.PAUSED_TOO_LONG, f"{reason} has lasted for {span(age)}", remedy)
    return replace(node, suspects=(overlong, *node.suspects))


def _with_driver_up(node: Node) -> Node:
    restart_targets = node.restart_targets
    if restart_targets.blocker and restart_targets.blocker.why is SkipReason.DRIVER:
        restart_targets = replace(restart_targets, blocker=None)
    return replace(node, suspects=_without_driver(node.suspects), restart_targets=restart_targets)


def _without_driver(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(it for it in findings if it.code is not Code.DRIVER_NOT_READY)
