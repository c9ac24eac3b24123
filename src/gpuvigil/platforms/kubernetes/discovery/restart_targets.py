"""Decides which of a node's pods we may delete, and what forbids it."""

from datetime import datetime

from gpuvigil.core.model.restart_targets import (
    AGENT_NEEDS_NO_RESTART,
    Component,
    Refusal,
    RestartTargets,
    Role,
    SkipReason,
)
from gpuvigil.core.sharing import shared
from gpuvigil.core.text import span
from gpuvigil.platforms.kubernetes.discovery.nodes import EXCLUDE, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.operand_pods import OperandPods, Topology

HANDS_OFF = "gpuvigil/hands-off"


def restart_targets_of(
    operands: OperandPods, hostengine_service: Component | None, grace: float, now: datetime
) -> RestartTargets:
    """`host_engine` is the user's command for a hostengine that runs as a host service."""
    pods = [pod for pod in (operands.hostengine, operands.exporter) if pod and not pod.leaving]
    components = [
        Component(pod.role, pod.title, pod.uid)
        for pod in pods
        if pod.from_daemon_set and pod.role is not Role.AGENT
    ]
    running = {pod.role for pod in pods if not pod.trouble}
    if operands.topology is Topology.HOST and hostengine_service:
        components.append(hostengine_service)
        running.add(Role.HOSTENGINE)
    exporter = operands.exporter
    return RestartTargets(
        tuple(components),
        shared(frozenset(running)),
        hostengine_is_separate=operands.topology is not Topology.EMBEDDED,
        blocker=_blocker(operands, grace, now),
        run=f"{exporter.uid}/{exporter.status.restart_count}" if exporter else "",
        version=exporter.version if exporter else "",
        memory_limit=exporter.memory_limit if exporter else None,
    )


def marking_blocker(node: NodeFacts) -> Refusal | None:
    """Return what forbids any change on the node: a label, or maintenance."""
    for label in (HANDS_OFF, EXCLUDE):
        if node.labels.get(label) == "true":
            return Refusal(SkipReason.HANDS_OFF, f"it is labelled {label}=true")
    if node.pause:
        return Refusal(SkipReason.PAUSED, f"it is in maintenance ({node.pause.label})")
    return None


def cordon_blocker(node: NodeFacts) -> Refusal | None:
    if node.cordon_is_ours and node.others_hold:
        return Refusal(SkipReason.PAUSED, f"it stays cordoned while it has {node.others_hold}")
    return None


def _blocker(operands: OperandPods, grace: float, now: datetime) -> Refusal | None:
    driver, exporter = operands.driver, operands.exporter
    if blocker := marking_blocker(operands.node):
        return blocker
    if operands.agent_is_exporter:
        return AGENT_NEEDS_NO_RESTART
    if operands.cloud:
        return Refusal(SkipReason.MANAGED, f"{operands.cloud} manages its exporter")
    if exporter and not exporter.from_daemon_set:
        return Refusal(SkipReason.NOT_OURS, f"no DaemonSet would replace {exporter.title}")
    if driver:
        since = max(filter(None, (driver.ready_since, driver.since)), default=now)
        settled = not grace or (now - since).total_seconds() >= grace
        if driver.trouble or not driver.status.ready or not settled:
            return Refusal(
                SkipReason.DRIVER, f"{driver.title} has not been Ready for {span(grace)}"
            )
    return None
