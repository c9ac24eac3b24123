"""Reports DCGM pods that lack our gate or probe, and pods that wait in the gate."""

import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.injection import GATE_CONTAINER, WEBHOOK_CONFIGURATION
from gpuvigil.platforms.kubernetes.discovery.operand_pods import OperandPods, kubectl_for
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts


def unguarded(operands: OperandPods) -> Iterator[Finding]:
    """Find pods without our gate or probe.

    It reads the spec, since an injection can partly fail.
    """
    for pod in _dcgm_pods(operands):
        if pod.lacks and not pod.cloud:
            yield _unguarded(pod.role, pod.lacks)


def held_by_the_gate(operands: OperandPods, kubectl: Sequence[str]) -> Iterator[Finding]:
    """Find pods that wait in the gate. An exporter that cannot pull it is reported elsewhere."""
    for pod in _dcgm_pods(operands):
        if pod.waits_in == GATE_CONTAINER and not (pod.cannot_pull and pod is operands.exporter):
            code = Code.EXPORTER_MISSING if pod.cannot_pull else Code.DRIVER_NOT_READY
            yield Finding(code, f"{pod.title} {pod.trouble}", gate_remedy(pod, kubectl))


def gate_remedy(pod: PodFacts, kubectl: Sequence[str]) -> str:
    log = kubectl_for(kubectl, pod, "logs", pod.name, "-c", GATE_CONTAINER)
    first = (
        "Set the webhook's `--image` to an image that this node can pull. Then delete the pod."
        if pod.cannot_pull
        else f"See what the gate waits for: `{log}`."
    )
    remove = shlex.join([*kubectl, "delete", "mutatingwebhookconfiguration", WEBHOOK_CONFIGURATION])
    renew = kubectl_for(kubectl, pod, "delete", "pod", pod.name)
    return (
        f"{first} Only as a last resort, start it without the gate. That turns the webhook off "
        f"for the whole cluster, until the next `helm upgrade`: run `{remove}`, then run `{renew}`"
    )


def _dcgm_pods(operands: OperandPods) -> list[PodFacts]:
    return (
        []
        if operands.agent_is_exporter
        else [*filter(None, (operands.hostengine, operands.exporter))]
    )


@lru_cache
def _unguarded(role: str, lacks: str) -> Finding:
    """Return the note. It names no pod, so all nodes share one object."""
    return Finding(
        Code.UNGUARDED,
        f"the {role}'s pod has no gpuvigil {lacks}, so it can run without GPUs",
        "`gpuvigil webhook` adds them to the GPU Operator's new pods. If it is installed, delete "
        "this pod so that it is created again. If that does not help, read the webhook's log.",
    )
