"""Whether a node's DCGM pods have our gate and probe, and what to do when the gate holds one."""

import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.injection import GATE_CONTAINER, WEBHOOK_CONFIGURATION
from gpuvigil.platforms.kubernetes.discovery.operand_pods import OperandPods, kubectl_for
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts


def unguarded(operands: OperandPods) -> Iterator[Finding]:
    """By the spec alone: an injection can fail in part, so no marker would prove it."""
    for pod in _dcgm_pods(operands):
        if pod.lacks and not pod.cloud:
            yield _unguarded(pod.role, pod.lacks)


def held_by_the_gate(operands: OperandPods, kubectl: Sequence[str]) -> Iterator[Finding]:
    """Causes, if the node is dark. An exporter that cannot pull the gate is a finding already."""
    for pod in _dcgm_pods(operands):
        if pod.waits_in == GATE_CONTAINER and not (pod.cannot_pull and pod is operands.exporter):
            code = Code.EXPORTER_MISSING if pod.cannot_pull else Code.DRIVER_NOT_READY
            yield Finding(code, f"{pod.title} {pod.trouble}", way_out(pod, kubectl))


def way_out(pod: PodFacts, kubectl: Sequence[str]) -> str:
    log = kubectl_for(kubectl, pod, "logs", pod.name, "-c", GATE_CONTAINER)
    first = (
        "Make the webhook's `--image` one that this node can pull, and delete the pod."
        if pod.cannot_pull
        else f"See what the gate waits for: `{log}`."
    )
    remove = shlex.join([*kubectl, "delete", "mutatingwebhookconfiguration", WEBHOOK_CONFIGURATION])
    renew = kubectl_for(kubectl, pod, "delete", "pod", pod.name)
    return f"{first} To start it without the gate: `{remove}`, then `{renew}`"


def _dcgm_pods(operands: OperandPods) -> list[PodFacts]:
    return (
        []
        if operands.agent_is_exporter
        else [*filter(None, (operands.hostengine, operands.exporter))]
    )


@lru_cache
def _unguarded(role: str, lacks: str) -> Finding:
    """It names no pod, so that a whole fleet shares it."""
    return Finding(
        Code.UNGUARDED,
        f"the {role}'s pod lacks our {lacks}, so it can start or stay blind",
        "`gpuvigil webhook` guards the GPU Operator's pods as they are created. If it is "
        "installed, replace this pod, and read the webhook's log if that does not help.",
    )
