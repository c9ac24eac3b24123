"""Finds problems in a node's labels and pod status, before any exporter is scraped."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.injection import GATE_CONTAINER
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.monitoring.agent_findings import LONGEST_PAUSE
from gpuvigil.core.text import span
from gpuvigil.platforms.kubernetes.discovery.injection_status import gate_remedy
from gpuvigil.platforms.kubernetes.discovery.nodes import DEPLOY, EXCLUDE, PRESENT, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.operand_pods import OperandPods, Topology, kubectl_for


def exporter_findings(
    operands: OperandPods, kubectl: Sequence[str], now: datetime
) -> Iterator[Finding]:
    pod = operands.exporter
    if not pod:
        if not operands.has_aks_exporter:
            daemon_sets = shlex.join([*kubectl, "get", "daemonset", "-A", "-o", "wide"])
            yield Finding(
                Code.EXPORTER_MISSING,
                "no exporter pod is on this node",
                "If dcgm-exporter is not installed, install it. Otherwise check that its "
                f"DaemonSet's node selector and tolerations fit the node: `{daemon_sets}`. If its "
                "pod is there but has unusual labels, give them with `--exporter-selector`.",
            )
        return
    describe = kubectl_for(kubectl, pod, "describe", "pod", pod.name)
    if dying := pod.crash_loop(now):
        log = kubectl_for(kubectl, pod, "logs", pod.name, "-c", pod.status.name, "--previous")
        yield Finding(
            Code.EXPORTER_RESTARTING,
            f"{pod.title} {dying}{_engine_trouble(operands)}",
            f"Another restart will not help. See why it exits: `{log}` and `{describe}`. If it "
            "was OOMKilled, raise its memory limit. If a probe failed, raise that probe's "
            "timeout.",
        )
    elif pod.trouble:
        is_gated = pod.waits_in == GATE_CONTAINER
        remedy = (
            gate_remedy(pod, kubectl) if is_gated else f"See why the pod does not run: `{describe}`"
        )
        yield Finding(Code.EXPORTER_MISSING, f"{pod.title} {pod.trouble}", remedy)


def _engine_trouble(operands: OperandPods) -> str:
    """Describe a problem of the hostengine. An exporter exits if it cannot reach it."""
    if operands.topology is Topology.POD and not operands.hostengine:
        return "; it needs a hostengine pod, and this node has none"
    if operands.hostengine and operands.hostengine.trouble:
        return f"; its hostengine {operands.hostengine.title} {operands.hostengine.trouble}"
    return ""


def driver_finding(
    operands: OperandPods, driver_shows: bool, kubectl: Sequence[str], now: datetime
) -> Finding | None:
    """`driver_shows` means that something that needs the driver has counted GPUs here."""
    driver, exporter = operands.driver, operands.exporter
    wait = "Do not restart the hostengine or the exporter until the driver works."
    if driver:
        trouble = driver.crash_loop(now) or driver.trouble
        if not trouble and driver.status.ready:
            return None
        log = kubectl_for(kubectl, driver, "logs", driver.name, "--all-containers", "--tail=100")
        evidence = f"{driver.title} {trouble or 'is not Ready'}"
        return Finding(Code.DRIVER_NOT_READY, evidence, f"{wait} Read the driver's log: `{log}`")
    if exporter and exporter.waits_in == "toolkit-validation":
        evidence = "the GPU Operator has not validated the driver and the toolkit here"
    elif operands.node.labels.get(f"{DEPLOY}driver") == "true" and not (driver_shows or exporter):
        evidence = "the node has no driver pod, and nothing on it has counted a GPU"
    else:
        return None
    pods = _pods_here(operands, kubectl)
    return Finding(
        Code.DRIVER_NOT_READY,
        evidence,
        f"{wait} Find the operator's pod that is not Ready: `{pods}`",
    )


def lost_gpus(facts: NodeFacts, node: Node, kubectl: Sequence[str]) -> Finding | None:
    if not facts.has_lost_its_gpus:
        return None
    due = f"; {node.expected} are expected ({node.expected_from})" if node.expected else ""
    exclude = shlex.join([*kubectl, "label", "node", node.name, f"{EXCLUDE}=true"])
    return Finding(
        Code.GPU_MISSING if node.expected or facts.resources else Code.COUNT_SUSPECT,
        f"it is labelled {PRESENT}=false, as the GPU Operator does when a node's last GPU has "
        f"left the PCI bus{due}",
        "Run `lspci -d 10de:` on the node. If it lists no GPU, power cycle the node. If that "
        f"does not help, ask your vendor. If the node should have no GPU, exclude it: `{exclude}`",
    )


def _pods_here(operands: OperandPods, kubectl: Sequence[str]) -> str:
    here = f"--field-selector=spec.nodeName={operands.node.name}"
    return shlex.join([*kubectl, "get", "pods", "-A", here])


def starting(operands: OperandPods, grace: float, now: datetime) -> str | None:
    pods = [pod for pod in (operands.driver, operands.hostengine, operands.exporter) if pod]
    if any(pod.crash_loop(now) for pod in pods):
        return None
    young = next((pod for pod in pods if pod.is_younger(grace, now)), None)
    return f"its {young.role} is starting (younger than --grace, {span(grace)})" if young else None


def is_settled(operands: OperandPods, grace: float, now: datetime) -> bool:
    """Return whether time alone can no longer change what these objects say about the node."""
    pods = [pod for pod in (operands.driver, operands.hostengine, operands.exporter) if pod]
    times = [it for pod in pods for it in (pod.since, pod.ready_since) if it]
    is_young = any((now - it).total_seconds() < grace for it in times)
    return not (is_young or operands.node.pause or any(pod.crash_loop(now) for pod in pods))


def overlong_pause(operands: OperandPods, kubectl: Sequence[str], now: datetime) -> Finding | None:
    pause = operands.node.pause
    age = (now - pause.since).total_seconds() if pause and pause.since else 0
    if not pause or age <= LONGEST_PAUSE:
        return None
    return Finding(
        Code.PAUSED_TOO_LONG,
        f"{pause.label} has been set for at least {span(age)}",
        "The driver manager or the MIG manager is stuck, often on a process that holds the GPUs. "
        f"Find its pod and read its log: `{_pods_here(operands, kubectl)}`. Then stop that "
        "process. Do not edit the operator's node labels by hand.",
    )
