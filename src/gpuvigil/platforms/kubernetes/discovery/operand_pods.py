"""Groups one node's driver, hostengine and exporter pods, and gives the commands for remedies."""

import re
import shlex
from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from gpuvigil.clients.hostengine import DEFAULT_PORT
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.platforms.kubernetes.discovery.counts import STATED
from gpuvigil.platforms.kubernetes.discovery.nodes import AKS_EXPORTER, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts

AKS_PORT = 19400
_THIS_HOST = re.compile(r"(tcp://)?(localhost|127\.0\.0\.1|\[::1\])\b|unix://")


class Topology(Enum):
    """Where the exporter's hostengine runs."""

    EMBEDDED = auto()
    POD = auto()
    HOST = auto()


class OperandPods(Struct, frozen=True):
    node: NodeFacts
    exporter: PodFacts | None = None
    hostengine: PodFacts | None = None
    driver: PodFacts | None = None
    topology: Topology = Topology.EMBEDDED
    agent: PodFacts | None = None

    @property
    def agent_is_exporter(self) -> bool:
        return self.exporter is not None and self.exporter.role is Role.AGENT

    @property
    def has_aks_exporter(self) -> bool:
        """AKS runs its exporter as a service of the host."""
        return not self.exporter and self.node.labels.get(AKS_EXPORTER) == "enabled"

    @property
    def cloud(self) -> str | None:
        if self.exporter:
            return self.exporter.cloud
        return "AKS" if self.has_aks_exporter else None

    @property
    def hostengine_address(self) -> tuple[str, int] | None:
        host = self.hostengine.ip if self.hostengine else ""
        if self.topology is Topology.HOST:
            host = self.node.address
        port = re.search(r":(\d{1,5})$", (self.exporter and self.exporter.spec.hostengine) or "")
        return (host, int(port[1]) if port else DEFAULT_PORT) if host else None


def operands_of(
    node: NodeFacts, pods: Sequence[PodFacts], agents_in: str | None = None
) -> OperandPods:
    """Pick a node's pods. With `agents_in`, an agent in another namespace is only an exporter."""

    def best(role: Role, namespace: str | None = None) -> PodFacts | None:
        # Prefer the user's own exporter, so that a cloud's exporter does not hide its failure.
        return min(
            (pod for pod in pods if pod.role is role and namespace in (None, pod.namespace)),
            key=lambda pod: (bool(pod.cloud), pod.leaving, bool(pod.trouble), pod.title),
            default=None,
        )

    exporter, hostengine = best(Role.EXPORTER), best(Role.HOSTENGINE)
    remote = exporter and exporter.spec.hostengine
    agent = best(Role.AGENT, agents_in)
    if not exporter and node.labels.get(AKS_EXPORTER) != "enabled":
        exporter = agent or best(Role.AGENT)
    if not exporter or not remote:
        topology = Topology.EMBEDDED
    elif _THIS_HOST.match(remote) and not (hostengine and hostengine.host_network):
        # Without the host's network, localhost is a sidecar, which restarts with the exporter.
        on_host = exporter.host_network or remote.startswith("unix:")
        topology = Topology.HOST if on_host else Topology.EMBEDDED
    else:
        topology = Topology.POD if hostengine or "$" not in remote else Topology.HOST
    used = hostengine if topology is Topology.POD else None
    return OperandPods(node, exporter, used, best(Role.DRIVER), topology, agent)


def kubectl_for(kubectl: Sequence[str], pod: PodFacts, *words: str) -> str:
    return _join(*kubectl, "-n", pod.namespace, *words)


def _join(*words: str) -> str:
    return shlex.join(words)


class NodeCommands(Struct, frozen=True):
    """Builds a node's runbook when a remedy needs it."""

    operands: OperandPods
    kubectl: tuple[str, ...]

    def __call__(self) -> Runbook:
        return _runbook(self.operands, self.kubectl)


def _runbook(operands: OperandPods, kubectl: Sequence[str]) -> Runbook:
    exporter, hostengine, driver = operands.exporter, operands.hostengine, operands.driver
    node, plain = operands.node.name, Runbook()

    debug = [*kubectl, "debug", f"node/{node}", "-it", "--profile=sysadmin", "--image=busybox"]
    as_root = f"{shlex.join(debug)} -- chroot /host"
    drain = f"Drain the node: `{_join(*kubectl, 'drain', node, '--ignore-daemonsets')}`"

    def on_host(command: str) -> str:
        return f"{as_root} {command.removeprefix('sudo ')}"

    def inside(pod: PodFacts, verb: str, *rest: str) -> str:
        return kubectl_for(kubectl, pod, verb, pod.name, "-c", pod.status.name, *rest)

    restart_hostengine, ask_hostengine = None, on_host(plain.ask_hostengine)
    if hostengine:
        restart_hostengine = kubectl_for(kubectl, hostengine, "delete", "pod", hostengine.name)
        # The new pod has a new name.
        here = ("-l", hostengine.found_by, f"--field-selector=spec.nodeName={node}", "-o", "name")
        successor = kubectl_for(kubectl, hostengine, "get", "pod", *here)
        run = kubectl_for(kubectl, hostengine, "exec")
        ask_hostengine = f'{run} "$({successor})" -- {plain.ask_hostengine}'
    elif operands.topology is Topology.HOST or operands.has_aks_exporter:
        restart_hostengine = on_host(plain.restart_hostengine or "")

    nvidia_smi = inside(driver, "exec", "--", "nvidia-smi") if driver else on_host("nvidia-smi")
    return Runbook(
        f"{operands.cloud} manages this exporter; if the problem comes back, contact its support."
        if operands.cloud
        else "",
        inside(exporter, "logs", "--tail=100") if exporter else on_host(plain.exporter_log),
        kubectl_for(kubectl, exporter, "delete", "pod", exporter.name)
        if exporter
        else on_host(plain.restart_exporter),
        restart_hostengine,
        ask_hostengine,
        f"{nvidia_smi} -L",
        _join(*kubectl, "label", "--overwrite", "node", node, f"{STATED}=N"),
        as_root,
        nvidia_smi,
        stop_work=drain,
        reboot_steps=(drain, f"Reboot it: `{as_root} reboot`"),
        return_to_service="When the GPU works again, uncordon the node: "
        f"`{_join(*kubectl, 'uncordon', node)}`",
    )
