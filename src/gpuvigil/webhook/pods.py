"""Adds the gate and a liveness probe to the GPU Operator's pods."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.core.model.injection import GATE_CONTAINER, has_probe
from gpuvigil.formats.kubernetes.meta import ApiObject
from gpuvigil.formats.kubernetes.pods import Container, PodSpec
from gpuvigil.webhook.liveness import exporter_probe, hostengine_probe
from gpuvigil.webhook.patch import Changes, append, put, warn

_NRI_ANNOTATION = "nvidia.cdi.k8s.io/container."
_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


class _Metadata(ApiObject, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Pod(ApiObject, frozen=True):
    """A pod that is being created. Unlike `PodObject`, it keeps every annotation."""

    spec: PodSpec
    metadata: _Metadata = _Metadata()


@dataclass(frozen=True)
class Operand:
    container: str
    probe: Callable[[Container], dict[str, Any] | None] | None = None
    on_request: str | None = None
    """Its name for `--also-gate`. Workloads depend on such a pod, so its gate has a time limit."""


# By the label `app`. The validator is left out: driver upgrades wait for it.
_OPERANDS = {
    "nvidia-dcgm": Operand("nvidia-dcgm-ctr", hostengine_probe),
    "nvidia-dcgm-dra": Operand("nvidia-dcgm-ctr", hostengine_probe),
    "nvidia-dcgm-exporter": Operand("nvidia-dcgm-exporter", exporter_probe),
    "nvidia-dcgm-exporter-dra": Operand("nvidia-dcgm-exporter-dra", exporter_probe),
    "nvidia-device-plugin-daemonset": Operand("nvidia-device-plugin", on_request="device-plugin"),
    "gpu-feature-discovery": Operand("gpu-feature-discovery", on_request="feature-discovery"),
    "nvidia-mig-manager": Operand("nvidia-mig-manager", on_request="mig-manager"),
}
ON_REQUEST = tuple(it.on_request for it in _OPERANDS.values() if it.on_request)


def mutate_pod(pod: Pod, settings: WebhookConfig) -> Changes:
    operand = _OPERANDS.get(pod.metadata.labels.get("app", ""))
    if not operand or (operand.on_request and operand.on_request not in settings.also_gate):
        return Changes()
    names = [it.name for it in pod.spec.containers]
    if operand.container not in names:
        return warn(f"not changed: it has no container {operand.container}")
    index = names.index(operand.container)
    main = pod.spec.containers[index]
    return _add_gate(pod, main, operand, settings) + _replace_probe(main, index, operand)


def _replace_probe(main: Container, index: int, operand: Operand) -> Changes:
    command = main.liveness_probe.exec.command
    if not operand.probe or has_probe(command):
        return Changes()
    if command:
        return warn(f"no probe added: {main.name} already has one that runs a command")
    if not (probe := operand.probe(main)):
        return warn(f"no probe added: the spec does not show where {main.name} listens")
    return put(f"/spec/containers/{index}/livenessProbe", probe)


def _add_gate(pod: Pod, main: Container, operand: Operand, settings: WebhookConfig) -> Changes:
    path, before = "/spec/initContainers", [it.name for it in pod.spec.init_containers]
    if GATE_CONTAINER in before[:-1]:
        # Another webhook has added a container since we were first called.
        source = f"{path}/{before.index(GATE_CONTAINER)}"
        return Changes(({"op": "move", "from": source, "path": f"{path}/-"},))
    if GATE_CONTAINER in before:
        return Changes()

    gate, changes = _gate(pod, main, operand, settings), Changes()
    if devices := pod.metadata.annotations.get(_NRI_ANNOTATION + main.name):
        key = (_NRI_ANNOTATION + GATE_CONTAINER).replace("/", "~1")
        changes += put(f"/metadata/annotations/{key}", devices)
    elif not main.resources.get("claims"):
        if not pod.spec.runtime_class_name and "toolkit-validation" not in before:
            # The pod gets its library in some other way, so the gate would never find one.
            return warn("no gate added: nothing shows that the NVIDIA toolkit serves this pod")
        gate["env"] = _toolkit_variables(main)
    secrets = [it.name for it in pod.spec.image_pull_secrets]
    for name in settings.pull_secrets:
        if name not in secrets:
            changes += append("/spec/imagePullSecrets", {"name": name}, not secrets)
            secrets.append(name)
    return changes + append(path, gate, not before)


def _gate(pod: Pod, main: Container, operand: Operand, settings: WebhookConfig) -> dict[str, Any]:
    giving_way = ["--give-way", f"--timeout={math.ceil(settings.give_way_after)}s"]
    security = pod.spec.security_context | main.security_context
    names_a_user = "runAsUser" in security or security.get("runAsNonRoot")
    return {
        "name": GATE_CONTAINER,
        "image": settings.image,
        "imagePullPolicy": settings.pull_policy,
        "command": ["gpuvigil", "gate"],
        "args": giving_way if operand.on_request else ["--renew-after=2m"],
        # The same claims, and the same sizes, which keep the pod's QoS class and its quota.
        "resources": main.resources,
        # NVIDIA's images run as root, even if ours does not.
        "securityContext": main.security_context | ({} if names_a_user else {"runAsUser": 0}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _toolkit_variables(main: Container) -> list[dict[str, str]]:
    """Return the variables that make the runtime inject NVML. NVIDIA's images set them too."""
    own = main.variable(_VISIBLE_DEVICES)
    devices = "all" if own in ("", "void", "none") else own
    return [
        {"name": _VISIBLE_DEVICES, "value": devices},
        {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "utility"},
    ]
