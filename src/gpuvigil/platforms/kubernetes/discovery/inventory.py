"""From what the cluster's objects say to the GPU nodes that should be monitored."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.inventory import Absence, Agent, Claim, Exporter, Inventory, Node, State
from gpuvigil.core.model.restart_targets import Unit
from gpuvigil.core.monitoring.agent_findings import unheard
from gpuvigil.core.text import listed
from gpuvigil.platforms.kubernetes.discovery import counts, injection_status, status
from gpuvigil.platforms.kubernetes.discovery.exporter_spec import ExporterSpec
from gpuvigil.platforms.kubernetes.discovery.nodes import AKS_EXPORTER, EXCLUDE, NodeFacts
from gpuvigil.platforms.kubernetes.discovery.operand_pods import AKS_PORT, Stack, runbook, stack_of
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts
from gpuvigil.platforms.kubernetes.discovery.restart_targets import controls_of
from gpuvigil.platforms.kubernetes.discovery.slices import Published, SliceFacts, published


class Settings(Struct, frozen=True):
    grace: float = 120.0
    expect_gpus: int | None = None
    scheme: str = "http"
    """For an exporter whose probes do not tell."""
    kubectl: tuple[str, ...] = ("kubectl",)
    host_engine: Unit | None = None
    remembered: Mapping[str, str] = {}
    """The UIDs of nodes that once had GPUs, by name."""
    agents_in: str | None = None
    """The namespace whose agents may be acted on."""


class Facts(Struct, frozen=True):
    """A finding stands in place of what could not be listed."""

    nodes: Sequence[NodeFacts] | Finding
    pods: Sequence[PodFacts] | Finding = ()
    slices: Sequence[SliceFacts] | Finding = ()


def take_inventory(
    facts: Facts, settings: Settings, now: datetime
) -> tuple[Inventory, dict[str, Stack]]:
    pods, slices = defaultdict[str, list[PodFacts]](list), defaultdict[str, list[SliceFacts]](list)
    for pod in () if isinstance(facts.pods, Finding) else facts.pods:
        pods[pod.node].append(pod)
    for each in () if isinstance(facts.slices, Finding) else facts.slices:
        slices[each.node].append(each)
    known = facts.nodes
    if isinstance(known, Finding):
        known = [NodeFacts(name) for name in {*pods, *slices}]

    all_stacks = [stack_of(node, pods[node.name], settings.agents_in) for node in known]
    stacks = {
        it.node.name: it
        for it in all_stacks
        if _has_gpus(it, slices[it.node.name])
        or settings.remembered.get(it.node.name) == it.node.uid
    }
    offers = {name: published(slices[name]) for name in stacks}
    claims = {name: counts.claims(stack.node, offers[name]) for name, stack in stacks.items()}
    usual = counts.usual_counts(
        (stacks[name].node, own[0].count) for name, own in claims.items() if own
    )
    unlisted = facts.pods if isinstance(facts.pods, Finding) else None
    nodes = tuple(
        _with_status(
            _counted(stack, offers[name], claims[name], usual, settings),
            stack,
            offers[name],
            unlisted,
            settings,
            now,
        )
        for name, stack in stacks.items()
    )
    gaps = [it for it in (facts.nodes, facts.pods, facts.slices) if isinstance(it, Finding)]
    detected_by = _detected_by(stacks.values())
    return Inventory("kubernetes", detected_by, nodes, tuple(dict.fromkeys(gaps))), stacks


def _has_gpus(stack: Stack, slices: Sequence[SliceFacts]) -> bool:
    # The standalone chart has no node selector, so its pods also crash-loop on CPU nodes.
    exporter_runs = stack.exporter and not stack.exporter.trouble and stack.exporter.status.ready
    has_devices = any(each.devices for each in slices)
    return bool(stack.node.claims_gpus or has_devices or stack.driver or exporter_runs)


def _detected_by(stacks: Iterable[Stack]) -> str:
    ways = set()
    for stack in stacks:
        if stack.exporter:
            ways.add(f"pods labelled {stack.exporter.found_by}")
        elif stack.has_aks_exporter:
            ways.add(f"nodes labelled {AKS_EXPORTER}=enabled")
    return listed(sorted(ways)) or "the cluster, where no exporter was seen"


def _counted(
    stack: Stack,
    offer: Published,
    claims: list[Claim],
    usual: Mapping[tuple[str, str], int],
    settings: Settings,
) -> Node:
    spec = stack.exporter and stack.exporter.spec
    node = Node(
        stack.node.name,
        runbook=runbook(stack, settings.kubectl),
        findings=offer.findings,
        machine=stack.node.uid,
        partly_hidden=bool(offer.passed_through or (spec and spec.is_restricted)),
        count_is_stated=bool(settings.expect_gpus) or counts.STATED in stack.node.labels,
        agent=_agent(stack, offer, settings),
    )
    if settings.expect_gpus:
        return replace(node, expected=settings.expect_gpus, expected_from="--expect-gpus")
    best = claims[0] if claims else None
    if spec and spec.is_restricted and counts.STATED not in stack.node.labels:
        return _restricted(node, spec, best, counts.higher_claim(stack.node, claims, usual))
    return replace(
        node,
        expected=best and best.count,
        expected_from=best and best.source,
        expected_may_be_shares=[it.source for it in claims] == [counts.ALLOCATABLE],
        higher_claim=None
        if offer.passed_through
        else counts.higher_claim(stack.node, claims, usual),
        known_gpus=() if counts.STATED in stack.node.labels else offer.gpus,
    )


def _restricted(node: Node, spec: ExporterSpec, best: Claim | None, higher: Claim | None) -> Node:
    """One `-d` serves nodes of all sizes, so an index that a node does not have is not owed."""

    def among(claim: Claim | None) -> int:
        return sum(not claim or index < claim.count for index in spec.chosen_gpus or ())

    if not among(best):
        return node
    return replace(
        node,
        expected=among(best),
        expected_from=f"the exporter's --devices {spec.devices}",
        higher_claim=Claim(among(higher), higher.source) if higher else None,
    )


def _with_status(
    node: Node,
    stack: Stack,
    offer: Published,
    pods_unlisted: Finding | None,
    settings: Settings,
    now: datetime,
) -> Node:
    kubectl = settings.kubectl
    overlong = status.overlong_pause(stack, kubectl, now)
    if absence := _absence(stack, offer, overlong is not None):
        if absence.state is State.EXCLUDED:
            return Node(node.name, absence=absence, machine=node.machine, partly_hidden=True)
        return replace(node, absence=absence, agent=None if stack.node.not_ready else node.agent)
    if pods_unlisted:
        return replace(node, findings=(*node.findings, pods_unlisted))

    facts = stack.node
    loss = status.lost_gpus(facts, node, kubectl)
    if loss and not _source(stack, settings.scheme):
        return replace(node, findings=(*node.findings, loss))
    driver_shows = bool(
        offer.gpus or any(facts.resources.values()) or "nvidia.com/gpu.count" in facts.labels
    )
    suspects = (
        overlong,
        loss,
        status.driver_finding(stack, driver_shows, kubectl, now),
        *injection_status.held_by_the_gate(stack, kubectl),
    )
    return replace(
        node,
        source=_source(stack, settings.scheme),
        findings=(
            *node.findings,
            *status.exporter_findings(stack, kubectl, now),
            *injection_status.unguarded(stack),
            *_agent_not_running(stack),
        ),
        suspects=tuple(filter(None, suspects)),
        controls=controls_of(stack, settings.host_engine, settings.grace, now),
        starting=status.starting(stack, settings.grace, now),
    )


def _absence(stack: Stack, offer: Published, pause_is_overlong: bool) -> Absence | None:
    node = stack.node
    if node.labels.get(EXCLUDE) == "true":
        return Absence(State.EXCLUDED, f"labelled {EXCLUDE}=true")
    if offer.passed_through and offer.complete and not offer.gpus:
        return Absence(State.EXCLUDED, "its GPUs are bound to vfio, where the host cannot see them")
    # A node that left the operator's exporter for another one is still meant to be monitored.
    has_exporter = stack.has_aks_exporter or (stack.exporter and not stack.exporter.leaving)
    if node.opted_out and not has_exporter:
        return Absence(State.EXCLUDED, node.opted_out)
    if node.not_ready:
        return Absence(State.DOWN, node.not_ready)
    if node.pause and not pause_is_overlong:
        return Absence(State.PAUSED, f"maintenance ({node.pause.label})")
    return None


def _source(stack: Stack, scheme: str) -> Exporter | None:
    if stack.has_aks_exporter:
        return Exporter(_url("http", stack.node.address or stack.node.name, AKS_PORT))
    pod = stack.exporter
    if not pod or pod.trouble:
        return None
    serves_tls = pod.cloud == "EKS" and pod.spec.has_web_config
    url = _url(pod.spec.scheme or ("https" if serves_tls else scheme), pod.ip, pod.spec.port)
    return Exporter(url, pod.spec.collect_interval, pod.name)


def _agent_not_running(stack: Stack) -> tuple[Finding, ...]:
    pod = stack.agent
    if not pod or not pod.trouble or stack.agent_is_exporter:
        return ()
    return (unheard(f"the agent's {pod.title} {pod.trouble}"),)


def _agent(stack: Stack, offer: Published, settings: Settings) -> Agent | None:
    pod = stack.agent
    if not pod or pod.trouble:
        return None
    has_other_signs = stack.node.claims_gpus or offer.gpus or stack.driver
    return Agent(
        _url(pod.spec.scheme or settings.scheme, pod.ip, pod.spec.port).removesuffix("/metrics"),
        is_ours=pod.namespace == settings.agents_in,
        # An agent runs happily on a node without a GPU.
        only_sign_of_gpus=stack.agent_is_exporter and not has_other_signs,
    )


def _url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}/metrics"
