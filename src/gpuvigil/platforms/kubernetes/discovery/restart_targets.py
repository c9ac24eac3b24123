"""Which of a node's pods we may delete, and what forbids it."""

from datetime import datetime

from gpuvigil.core.model.restart_targets import (
    AGENT_NEEDS_NO_RESTART,
    Controls,
    Refusal,
    Role,
    Unit,
    Why,
)
from gpuvigil.core.text import span
from gpuvigil.platforms.kubernetes.discovery.nodes import EXCLUDE, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.operand_pods import Stack, Topology

HANDS_OFF = "gpuvigil/hands-off"


def controls_of(stack: Stack, host_engine: Unit | None, grace: float, now: datetime) -> Controls:
    """`host_engine` restarts a hostengine that is a service of the host, if the user can."""
    pods = [pod for pod in (stack.hostengine, stack.exporter) if pod and not pod.leaving]
    units = [
        Unit(pod.role, pod.title, pod.uid)
        for pod in pods
        if pod.from_daemon_set and pod.role is not Role.AGENT
    ]
    running = {pod.role for pod in pods if not pod.trouble}
    if stack.topology is Topology.HOST and host_engine:
        units.append(host_engine)
        running.add(Role.HOSTENGINE)
    exporter = stack.exporter
    return Controls(
        tuple(units),
        frozenset(running),
        engine_is_apart=stack.topology is not Topology.EMBEDDED,
        veto=_veto(stack, grace, now),
        run=f"{exporter.uid}/{exporter.status.restart_count}" if exporter else "",
        version=exporter.version if exporter else "",
        memory_limit=exporter.memory_limit if exporter else None,
    )


def marking_veto(node: NodeFacts) -> Refusal | None:
    """What forbids any change on the node."""
    for label in (HANDS_OFF, EXCLUDE):
        if node.labels.get(label) == "true":
            return Refusal(Why.HANDS_OFF, f"it is labelled {label}=true")
    if node.pause:
        return Refusal(Why.PAUSED, f"it is in maintenance ({node.pause.label})")
    return None


def cordon_veto(node: NodeFacts) -> Refusal | None:
    if node.cordon_is_ours and node.others_hold:
        return Refusal(Why.PAUSED, f"it stays cordoned while it has {node.others_hold}")
    return None


def _veto(stack: Stack, grace: float, now: datetime) -> Refusal | None:
    driver, exporter = stack.driver, stack.exporter
    if veto := marking_veto(stack.node):
        return veto
    if stack.agent_is_exporter:
        return AGENT_NEEDS_NO_RESTART
    if stack.cloud:
        return Refusal(Why.MANAGED, f"{stack.cloud} manages its exporter")
    if exporter and not exporter.from_daemon_set:
        return Refusal(Why.NOT_OURS, f"no DaemonSet would replace {exporter.title}")
    if driver:
        since = max(filter(None, (driver.ready_since, driver.since)), default=now)
        settled = not grace or (now - since).total_seconds() >= grace
        if driver.trouble or not driver.status.ready or not settled:
            return Refusal(Why.DRIVER, f"{driver.title} has not been Ready for {span(grace)}")
    return None
