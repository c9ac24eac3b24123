"""Builds the list of GPU nodes from the cluster's Nodes, Pods and ResourceSlices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.findings import Finding, Kind
from gpuvigil.core.model.inventory import (
    Agent,
    Exporter,
    Inventory,
    Node,
    ReportedCount,
    Runbook,
    State,
    Unavailability,
)
from gpuvigil.core.model.restart_targets import Component
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.monitoring.agent_findings import unheard
from gpuvigil.core.monitoring.detection import DEFAULT_GRACE
from gpuvigil.core.sharing import shared
from gpuvigil.core.text import listed
from gpuvigil.platforms.kubernetes.discovery import counts, injection_status, status
from gpuvigil.platforms.kubernetes.discovery.exporter_spec import ExporterSpec
from gpuvigil.platforms.kubernetes.discovery.nodes import AKS_EXPORTER, EXCLUDE, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.operand_pods import (
    AKS_PORT,
    NodeCommands,
    OperandPods,
    operands_of,
)
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts
from gpuvigil.platforms.kubernetes.discovery.restart_targets import restart_targets_of
from gpuvigil.platforms.kubernetes.discovery.slices import (
    ResourceSliceIndex,
    SliceFacts,
    index_slices,
)


class InventoryOptions(Struct, frozen=True):
    grace: float = DEFAULT_GRACE
    expect_gpus: int | None = None
    scheme: str = "http"
    """Used for an exporter whose probes show no scheme."""
    kubectl: tuple[str, ...] = ("kubectl",)
    hostengine_service: Component | None = None
    remembered: Mapping[str, str] = {}
    """The UIDs of nodes that once had GPUs, by name."""
    agents_in: str | None = None
    """The namespace whose agents are trusted."""


class Facts(Struct, frozen=True):
    """The listed objects. A list that failed is a finding."""

    nodes: Sequence[NodeFacts] | Finding
    pods: Sequence[PodFacts] | Finding = ()
    slices: Sequence[SliceFacts] | Finding = ()


class _Entry(Struct):
    """What was worked out for one node, and from what."""

    pods: tuple[PodFacts, ...]
    slices: tuple[SliceFacts, ...]
    operands: OperandPods
    has_gpus: bool
    offer: ResourceSliceIndex
    claims: Sequence[ReportedCount]
    kind: tuple[str, str] | None
    usual: int | None = None
    node: Node | None = None
    """None while it can still change with time alone."""


class InventoryCache:
    """Builds an inventory, and works a node out again only if its objects have changed.

    Only `remembered` may differ between the settings of two calls.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def take(
        self, facts: Facts, settings: InventoryOptions, now: datetime
    ) -> tuple[Inventory, dict[str, OperandPods]]:
        self._update(facts, settings)
        entries = [
            it
            for name, it in self._entries.items()
            if it.has_gpus or settings.remembered.get(name) == it.operands.node.uid
        ]
        usual = counts.usual_counts((it.kind, it.claims[0].count) for it in entries if it.claims)
        unlisted = facts.pods if isinstance(facts.pods, Finding) else None
        nodes = []
        for it in entries:
            node, count = it.node, usual.get(it.kind) if it.kind else None
            if not node or count != it.usual or unlisted:
                node = _counted(it.operands, it.offer, it.claims, usual, settings)
                node = _with_status(node, it.operands, it.offer, unlisted, settings, now)
                is_settled = not unlisted and status.is_settled(it.operands, settings.grace, now)
                it.node, it.usual = node if is_settled else None, count
            nodes.append(node)
        operands = {it.operands.node.name: it.operands for it in entries}
        gaps = [it for it in (facts.nodes, facts.pods, facts.slices) if isinstance(it, Finding)]
        detected_by = _detected_by(operands.values())
        return Inventory("kubernetes", detected_by, tuple(nodes), (*dict.fromkeys(gaps),)), operands

    def _update(self, facts: Facts, settings: InventoryOptions) -> None:
        pods = defaultdict[str, list[PodFacts]](list)
        slices = defaultdict[str, list[SliceFacts]](list)
        for pod in () if isinstance(facts.pods, Finding) else facts.pods:
            pods[pod.node].append(pod)
        for each in () if isinstance(facts.slices, Finding) else facts.slices:
            slices[each.node].append(each)
        known = facts.nodes
        if isinstance(known, Finding):
            known = [NodeFacts(name) for name in {*pods, *slices}]

        before, self._entries = self._entries, {}
        for node in known:
            it, own_pods, own_slices = (
                before.get(node.name),
                (*pods.pop(node.name, ()),),
                (*slices.pop(node.name, ()),),
            )
            if not it or (it.operands.node, it.pods, it.slices) != (node, own_pods, own_slices):
                operands = operands_of(node, own_pods, settings.agents_in)
                offer, has_gpus = index_slices(own_slices), _has_gpus(operands, own_slices)
                claims, kind = shared(((*counts.claims(node, offer),), counts.machine_type(node)))
                it = _Entry(own_pods, own_slices, operands, has_gpus, offer, claims, kind)
            self._entries[node.name] = it


def take_inventory(
    facts: Facts, settings: InventoryOptions, now: datetime
) -> tuple[Inventory, dict[str, OperandPods]]:
    return InventoryCache().take(facts, settings, now)


def _has_gpus(operands: OperandPods, slices: Sequence[SliceFacts]) -> bool:
    # The standalone chart has no node selector, so its pods also crash-loop on CPU nodes.
    exporter_runs = (
        operands.exporter and not operands.exporter.trouble and operands.exporter.status.ready
    )
    has_devices = any(each.devices for each in slices)
    return bool(operands.node.claims_gpus or has_devices or operands.driver or exporter_runs)


def _detected_by(operands_by_node: Iterable[OperandPods]) -> str:
    ways = set()
    for operands in operands_by_node:
        if operands.exporter:
            ways.add(f"pods labelled {operands.exporter.found_by}")
        elif operands.has_aks_exporter:
            ways.add(f"nodes labelled {AKS_EXPORTER}=enabled")
    return listed(sorted(ways)) or "the cluster, where no exporter was seen"


def _counted(
    operands: OperandPods,
    offer: ResourceSliceIndex,
    claims: Sequence[ReportedCount],
    usual: Mapping[tuple[str, str], int],
    settings: InventoryOptions,
) -> Node:
    spec = operands.exporter and operands.exporter.spec
    commands = NodeCommands(operands, settings.kubectl)
    node = Node(
        operands.node.name,
        commands=commands,
        findings=tuple(_with_reboot_steps(it, commands()) for it in offer.findings),
        machine=operands.node.uid,
        partly_hidden=bool(offer.passed_through or (spec and spec.is_restricted)),
        count_is_stated=bool(settings.expect_gpus) or counts.STATED in operands.node.labels,
        agent=_agent(operands, offer, settings),
        labels=operands.node.all_labels,
    )
    if settings.expect_gpus:
        return replace(node, expected=settings.expect_gpus, expected_from="--expect-gpus")
    best = claims[0] if claims else None
    if spec and spec.is_restricted and counts.STATED not in operands.node.labels:
        return _restricted(node, spec, best, counts.higher_count(operands.node, claims, usual))
    return replace(
        node,
        expected=best and best.count,
        expected_from=best and best.source,
        expected_may_be_shares=[it.source for it in claims] == [counts.ALLOCATABLE],
        higher_count=None
        if offer.passed_through
        else counts.higher_count(operands.node, claims, usual),
        known_gpus=() if counts.STATED in operands.node.labels else offer.gpus,
    )


def _with_reboot_steps(finding: Finding, commands: Runbook) -> Finding:
    if finding.kind is not Kind.GPU:
        return finding
    return replace(finding, remedy=remedies.reboot(commands, finding.remedy))


def _restricted(
    node: Node, spec: ExporterSpec, best: ReportedCount | None, higher: ReportedCount | None
) -> Node:
    """Count the GPUs in `--devices`.

    One value serves all nodes, so ignore indexes that it lacks.
    """

    def among(claim: ReportedCount | None) -> int:
        return sum(not claim or index < claim.count for index in spec.chosen_gpus or ())

    if not among(best):
        return node
    return replace(
        node,
        expected=among(best),
        expected_from=f"the exporter's --devices {spec.devices}",
        higher_count=ReportedCount(among(higher), higher.source) if higher else None,
    )


def _with_status(
    node: Node,
    operands: OperandPods,
    offer: ResourceSliceIndex,
    pods_unlisted: Finding | None,
    settings: InventoryOptions,
    now: datetime,
) -> Node:
    kubectl = settings.kubectl
    overlong = status.overlong_pause(operands, kubectl, now)
    if unavailable := _unavailability(operands, offer, overlong is not None):
        if unavailable.state is State.EXCLUDED:
            return Node(
                node.name,
                unavailable=unavailable,
                machine=node.machine,
                partly_hidden=True,
                labels=node.labels,
            )
        return replace(
            node, unavailable=unavailable, agent=None if operands.node.not_ready else node.agent
        )
    if pods_unlisted:
        return replace(node, findings=(*node.findings, pods_unlisted))

    facts = operands.node
    loss = status.lost_gpus(facts, node, kubectl)
    if loss and not _source(operands, settings.scheme):
        return replace(node, findings=(*node.findings, loss))
    driver_shows = bool(
        offer.gpus or any(facts.resources.values()) or "nvidia.com/gpu.count" in facts.labels
    )
    suspects = (
        overlong,
        loss,
        status.driver_finding(operands, driver_shows, kubectl, now),
        *injection_status.held_by_the_gate(operands, kubectl),
    )
    return replace(
        node,
        source=_source(operands, settings.scheme),
        findings=(
            *node.findings,
            *status.exporter_findings(operands, kubectl, now),
            *injection_status.unguarded(operands),
            *_agent_not_running(operands),
        ),
        suspects=tuple(filter(None, suspects)),
        restart_targets=restart_targets_of(
            operands, settings.hostengine_service, settings.grace, now
        ),
        starting=status.starting(operands, settings.grace, now),
    )


def _unavailability(
    operands: OperandPods, offer: ResourceSliceIndex, pause_is_overlong: bool
) -> Unavailability | None:
    node = operands.node
    if node.labels.get(EXCLUDE) == "true":
        return Unavailability(State.EXCLUDED, f"labelled {EXCLUDE}=true")
    if offer.passed_through and offer.complete and not offer.gpus:
        return Unavailability(
            State.EXCLUDED, "its GPUs are bound to vfio, where the host cannot see them"
        )
    # A node that left the operator's exporter for another one is still meant to be monitored.
    has_exporter = operands.has_aks_exporter or (
        operands.exporter and not operands.exporter.leaving
    )
    if node.opted_out and not has_exporter:
        return Unavailability(State.EXCLUDED, node.opted_out)
    if node.not_ready:
        return Unavailability(State.DOWN, node.not_ready)
    if node.pause and not pause_is_overlong:
        return Unavailability(State.PAUSED, f"maintenance ({node.pause.label})")
    return None


def _source(operands: OperandPods, scheme: str) -> Exporter | None:
    if operands.has_aks_exporter:
        return Exporter(_url("http", operands.node.address or operands.node.name, AKS_PORT))
    pod = operands.exporter
    if not pod or pod.trouble:
        return None
    serves_tls = pod.cloud == "EKS" and pod.spec.has_web_config
    url = _url(pod.spec.scheme or ("https" if serves_tls else scheme), pod.ip, pod.spec.port)
    return Exporter(url, pod.spec.collect_interval, pod.name)


def _agent_not_running(operands: OperandPods) -> tuple[Finding, ...]:
    pod = operands.agent
    if not pod or not pod.trouble or operands.agent_is_exporter:
        return ()
    return (unheard(f"the agent's {pod.title} {pod.trouble}"),)


def _agent(
    operands: OperandPods, offer: ResourceSliceIndex, settings: InventoryOptions
) -> Agent | None:
    pod = operands.agent
    if not pod or pod.trouble:
        return None
    has_other_signs = operands.node.claims_gpus or offer.gpus or operands.driver
    return Agent(
        _url(pod.spec.scheme or settings.scheme, pod.ip, pod.spec.port).removesuffix("/metrics"),
        is_ours=pod.namespace == settings.agents_in,
        # An agent also runs on a node without a GPU.
        only_sign_of_gpus=operands.agent_is_exporter and not has_other_signs,
    )


def _url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}/metrics"
