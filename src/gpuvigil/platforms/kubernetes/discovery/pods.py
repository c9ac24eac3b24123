"""Recognises exporter, hostengine, driver and agent pods, and reads their status."""

import sys
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model import injection
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.core.sharing import shared
from gpuvigil.core.text import clipped
from gpuvigil.formats.kubernetes.pods import (
    Container,
    ContainerState,
    ContainerStatus,
    PodObject,
    Running,
)
from gpuvigil.formats.quantity import parse_quantity
from gpuvigil.platforms.kubernetes.discovery.exporter_spec import ExporterSpec, exporter_spec

_NAME, _COMPONENT = "app.kubernetes.io/name", "app.kubernetes.io/component"
LABELS = {
    ("app", "nvidia-dcgm-exporter"): Role.EXPORTER,
    ("app", "nvidia-dcgm-exporter-dra"): Role.EXPORTER,
    ("app", "dcgm-exporter"): Role.EXPORTER,
    (_NAME, "dcgm-exporter"): Role.EXPORTER,
    (_NAME, "nvidia-dcgm-exporter"): Role.EXPORTER,
    (_NAME, "gke-managed-dcgm-exporter"): Role.EXPORTER,
    (_COMPONENT, "dcgm-exporter"): Role.EXPORTER,
    ("k8s-app", "dcgm-exporter"): Role.EXPORTER,
    ("app", "nvidia-dcgm"): Role.HOSTENGINE,
    ("app", "nvidia-dcgm-dra"): Role.HOSTENGINE,
    (_COMPONENT, "nvidia-driver"): Role.DRIVER,
    ("app", "nvidia-driver-daemonset"): Role.DRIVER,
    (_NAME, "gpuvigil"): Role.AGENT,
}
_CLOUD_NAMESPACES = {"gke-managed-system": "GKE", "amazon-cloudwatch": "EKS"}
_CONTAINER_HINTS = {
    Role.EXPORTER: "exporter",
    Role.HOSTENGINE: "dcgm",
    Role.DRIVER: "driver-ctr",
    Role.AGENT: "agent",
}

_LOST = "Unknown"
"""The runtime's reason for a container that it finds dead after a reboot."""
_STARTING = ("PodInitializing", "ContainerCreating")
_RESTARTS = 3
_FAILED_START = timedelta(seconds=30)
_STEADY_RUN = timedelta(hours=1)
# After this time the kubelet also resets a container's back-off.
_RECOVERED = timedelta(minutes=10)


class PodFacts(Struct, frozen=True):
    """A pod and the status of its main container."""

    role: Role
    namespace: str
    name: str
    uid: str
    node: str
    found_by: str
    """The label selector that found the pod."""
    ip: str
    host_network: bool
    status: ContainerStatus
    trouble: str | None
    """Why the container does not run."""
    waits_in: str | None
    """The init container that the pod waits for."""
    since: datetime | None
    """When the container started, or began to wait."""
    leaving: bool = False
    cloud: str | None = None
    spec: ExporterSpec = ExporterSpec()
    from_daemon_set: bool = False
    ready_since: datetime | None = None
    version: str = ""
    memory_limit: float | None = None
    lacks: str = ""
    """What the pod lacks: "gate", "probe", "gate and probe" or ""."""
    cannot_pull: bool = False
    """The image of that init container cannot be pulled."""

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"

    def is_younger(self, seconds: float, now: datetime) -> bool:
        return (
            seconds > 0 and self.since is not None and (now - self.since).total_seconds() < seconds
        )

    def crash_loop(self, now: datetime) -> str | None:
        """Describe a crash loop, or return None.

        A restart count never falls, so check the last run.
        """
        state, restarts = self.status.state, self.status.restart_count
        last = state.terminated or self.status.last_state.terminated
        how = f"{last.reason or 'ended'}, exit code {last.exit_code}" if last else "no cause given"
        description = f"has restarted {restarts} times (last: {how})"
        if state.waiting and state.waiting.reason == "CrashLoopBackOff":
            return f"is in CrashLoopBackOff and {description}"
        if restarts < _RESTARTS or not last or last.reason == _LOST or self.leaving:
            return None
        ran = last.finished_at - last.started_at if last.finished_at and last.started_at else None
        if ran and ran > _STEADY_RUN:
            return None
        if not state.running:
            return description
        killed = last.reason == "OOMKilled" or last.exit_code in (137, 143)
        if not killed and (not ran or ran < _FAILED_START):
            danger = _FAILED_START
        else:
            danger = max(_RECOVERED, 2 * (ran or timedelta()))
        return description if self.is_younger(danger.total_seconds(), now) else None


def selectors(with_exporters: bool) -> list[str]:
    """Return one selector for each label key, since a selector has no "or"."""
    values: dict[str, list[str]] = {}
    for (key, value), role in LABELS.items():
        if with_exporters or role is not Role.EXPORTER:
            values.setdefault(key, []).append(value)
    return [f"{key} in ({','.join(them)})" for key, them in values.items()]


def pod_facts(pod: PodObject, exporter_selector: str | None = None) -> PodFacts | None:
    """Read a pod. `exporter_selector` is set if the user's selector found it."""
    meta = pod.metadata
    known = (
        (role, f"{key}={value}")
        for (key, value), role in LABELS.items()
        if meta.labels.get(key) == value
    )
    role, found_by = (Role.EXPORTER, exporter_selector) if exporter_selector else next(known)
    if (meta.labels.get(_NAME), meta.labels.get(_COMPONENT)) == ("gpuvigil", "agent"):
        role, found_by = Role.AGENT, f"{_NAME}=gpuvigil,{_COMPONENT}=agent"
    elif role is Role.AGENT:
        return None
    node = pod.spec.node_name or meant_for(pod.spec.affinity)
    if not node:
        return None
    container = _main_container(pod, role)
    status = _status_of(pod, container.name)
    # After a reboot, init containers run again while the phase stays Running.
    waits = pod.status.phase in ("Pending", "Running") and not status.state.running
    blocking_init = next(
        (it for it in pod.status.init_container_statuses if waits and not it.ready), None
    )
    started = (
        status.state.running.started_at if status.state.running else _restarted_at(pod, status)
    )
    return PodFacts(
        role,
        shared(meta.namespace),
        meta.name,
        meta.uid,
        sys.intern(node),
        shared(found_by),
        pod.status.pod_ip,
        pod.spec.host_network,
        replace(status, name=shared(status.name), last_state=shared(status.last_state)),
        _trouble(pod, status, blocking_init),
        blocking_init.name if blocking_init else None,
        meta.deletion_timestamp or started or pod.status.start_time or meta.creation_timestamp,
        leaving=meta.deletion_timestamp is not None,
        cloud=_CLOUD_NAMESPACES.get(meta.namespace),
        spec=shared(
            exporter_spec(container) if role in (Role.EXPORTER, Role.AGENT) else ExporterSpec()
        ),
        from_daemon_set=any(
            it.kind == "DaemonSet" and it.controller for it in meta.owner_references
        ),
        ready_since=next(
            (it.last_transition_time for it in pod.status.conditions if it.type == "Ready"), None
        ),
        # The hash is of the whole template, so it covers the image, the flags and the mounts.
        version=shared(meta.labels.get("controller-revision-hash") or container.image),
        memory_limit=parse_quantity(container.resources.get("limits", {}).get("memory", "")),
        lacks=_lacks(pod, container),
        cannot_pull=bool(blocking_init and _pull_failure(blocking_init)),
    )


def _restarted_at(pod: PodObject, main: ContainerStatus) -> datetime | None:
    """Return when a pod started again after a reboot. Its own start time does not change."""
    waiting, last = main.state.waiting, main.state.terminated or main.last_state.terminated
    inits = pod.status.init_container_statuses
    is_starting = not all(it.ready for it in inits) or (waiting and waiting.reason in _STARTING)
    was_lost = last is not None and last.reason == _LOST
    if not (was_lost or (is_starting and pod.status.phase == "Running")):
        return None
    times = [last.finished_at] if last else []
    for init in inits:
        # Ignore an init container that keeps failing: it would always look new.
        before = init.last_state.terminated
        if init.state.running and not (before and before.exit_code and before.reason != _LOST):
            times.append(init.state.running.started_at)
        elif init.state.terminated and init.ready:
            times.append(init.state.terminated.finished_at)
    return max(filter(None, times), default=None)


def _main_container(pod: PodObject, role: Role) -> Container:
    hint = _CONTAINER_HINTS[role]
    return max(pod.spec.containers, key=lambda it: (hint in it.name, hint in it.image))


def _status_of(pod: PodObject, name: str) -> ContainerStatus:
    for status in pod.status.container_statuses:
        if status.name == name:
            return status
    if pod.status.phase != "Running":
        return ContainerStatus(name)
    ready = any(it.type == "Ready" and it.status == "True" for it in pod.status.conditions)
    return ContainerStatus(name, ready, state=ContainerState(Running(pod.status.start_time)))


def _trouble(
    pod: PodObject, status: ContainerStatus, blocking_init: ContainerStatus | None
) -> str | None:
    if pod.metadata.deletion_timestamp:
        return "is terminating"
    if blocking_init and blocking_init.name == injection.GATE_CONTAINER:
        return _held_by_the_gate(pod, blocking_init)
    if blocking_init:
        return f"waits in its init container {blocking_init.name}"
    if not pod.spec.node_name:
        return "is not scheduled"
    if status.state.running and pod.status.pod_ip and pod.status.phase != "Failed":
        return None
    stopped = status.state.waiting or status.state.terminated
    return (
        f"is not running ({(stopped and stopped.reason) or pod.status.reason or pod.status.phase})"
    )


def _held_by_the_gate(pod: PodObject, gate: ContainerStatus) -> str:
    if failure := _pull_failure(gate):
        image = next((it.image for it in pod.spec.init_containers if it.name == gate.name), "")
        return f"cannot pull {image}, the image of the gpuvigil gate ({failure})"
    last = gate.state.terminated or gate.last_state.terminated
    said = clipped(last.message.strip().rpartition("\n")[2], 200) if last else ""
    return (
        "waits in the gpuvigil "
        f"gate{f', which last said: {said}' if said else ' until the driver works'}"
    )


def _pull_failure(status: ContainerStatus) -> str | None:
    waiting = status.state.waiting
    return waiting.reason if waiting and "Image" in waiting.reason else None


def _lacks(pod: PodObject, container: Container) -> str:
    gate = injection.has_gate(it.name for it in pod.spec.init_containers)
    if injection.has_probe(container.liveness_probe.exec.command):
        return "" if gate else "gate"
    return "probe" if gate else "gate and probe"


def meant_for(raw_affinity: msgspec.Raw) -> str | None:
    """Return the node of an unscheduled DaemonSet pod, which is named in its affinity."""
    affinity: Any = msgspec.json.decode(raw_affinity)
    try:
        required = affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        return str(required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0])
    except (LookupError, TypeError):
        return None
