"""Matches the exporters that were found behind a Service with Slurm's nodes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.inventory import Exporter, KnownGpu, Node, Runbook
from gpuvigil.core.model.restart_targets import Refusal, RestartTargets, SkipReason
from gpuvigil.core.text import counted
from gpuvigil.formats.slurm.host_list import folded
from gpuvigil.platforms.slurm.exporter_discovery import DiscoveredExporters
from gpuvigil.platforms.slurm.node_names import NodeNameResolver
from gpuvigil.platforms.slurm.service import SEE_EACH_NODE, Endpoint

_POD_NAME = re.compile(r"dcgm|exporter|gpuvigil")
_IN_A_POD = RestartTargets(
    blocker=Refusal(SkipReason.NOT_OURS, "its exporter is a pod: give a --kubeconfig")
)
_RUNBOOK = Runbook(
    where="With its pod from `kubectl get pods -A -o wide -l app=nvidia-dcgm-exporter`:",
    exporter_log="kubectl logs -n NAMESPACE EXPORTER_POD",
    restart_exporter="kubectl delete pod -n NAMESPACE EXPORTER_POD",
    restart_hostengine="kubectl delete pod -n NAMESPACE HOSTENGINE_POD",
    ask_hostengine="kubectl exec -n NAMESPACE HOSTENGINE_POD -- dcgmi discovery -l",
    ask_driver="kubectl exec -n NAMESPACE DRIVER_POD -- nvidia-smi -L",
)


class ExporterMatch(Struct, frozen=True):
    nodes: tuple[Node, ...]
    findings: tuple[Finding, ...]
    tally: str
    """Such as "18 of 18 nodes"."""


def match_exporters(
    own: Sequence[Node], others: Sequence[Node], found: DiscoveredExporters, names: NodeNameResolver
) -> ExporterMatch:
    """`own` are the nodes to match. `others` are not, but their exporters may have answered."""
    named, nameless = _split_by_name(found, names)
    sought = [node for node in own if node.name not in found.direct]
    left = [node for node in sought if node.name not in named]
    if own and not left:
        nameless = []
    unmatched_others = sum(node.name not in named and not node.is_excluded for node in others)
    short = min(len(left), max(0, len(left) + unmatched_others - len(nameless)))
    tally = f"{len(own) - short:,} of {counted(len(own), 'node')}"

    trouble = found.sampled.trouble() if found.sampled else None
    # A Service that we cannot reach does not matter if all nodes were found in another way.
    findings = [trouble] if trouble and (short or not own or trouble.kind is not Kind.SIGHT) else []
    if trouble and trouble.kind is Kind.SIGHT and not found.backends:
        unseen = Finding(trouble.code, "no exporter was found for it", trouble.remedy)
    else:
        unseen = Finding(Code.SAMPLED_ONLY, "no answer came from it", SEE_EACH_NODE)
        if short:
            text = _unseen_text(left, nameless, unmatched_others, some_named=len(left) < len(own))
            findings.append(Finding(Code.SAMPLED_ONLY, f"{tally} seen; {text}", SEE_EACH_NODE))

    nodes = [
        *(node for node in own if node.name in found.direct),
        *(_served(node, named[node.name]) for node in sought if node.name in named),
    ]
    if nameless:
        nodes += _by_count(left, nameless, unseen, {node.name for node in (*nodes, *others)})
    else:
        nodes += (_unseen(node, unseen) for node in left)
    return ExporterMatch(
        tuple(nodes), tuple(findings), tally if own else counted(len(nameless), "node")
    )


def _split_by_name(
    found: DiscoveredExporters, names: NodeNameResolver
) -> tuple[dict[str, Endpoint], list[Endpoint]]:
    """Split exporters into those that name a node and the rest.

    If other host labels name Slurm nodes, an exporter that names an unknown host is dropped.
    """
    owners = [(names.node_at(it.host), it) for it in found.backends]
    claims = Counter(owner for owner, _ in owners if owner)
    labels_tell = bool(claims) or any(names.node_at(it.host) for it in found.direct.values())
    named = {owner: it for owner, it in owners if owner and claims[owner] == 1}
    nameless = [
        it
        for owner, it in owners
        if owner not in named and (owner or not (labels_tell and _may_name_a_node(it.host)))
    ]
    return named, nameless


def _may_name_a_node(label: str) -> bool:
    return bool(label) and not _POD_NAME.search(label)


def _unseen_text(
    left: Sequence[Node], nameless: Sequence[Endpoint], unmatched_others: int, some_named: bool
) -> str:
    names = folded(node.name for node in left)
    if not nameless:
        return f"never seen: {names}"
    text = "the exporters' host labels do not show which nodes are missing"
    if unmatched_others:
        text += (
            f", and {unmatched_others:,} of them may be of nodes that are down or counted already"
        )
    return f"{text}; look among {names}" if some_named else text


def _by_count(
    left: Sequence[Node], nameless: Sequence[Endpoint], unseen: Finding, taken: set[str]
) -> Iterator[Node]:
    """Match exporters that name no node: first by GPU count, then in any order."""
    free_nodes = sorted(left, key=lambda node: node.expected or 0)
    matched: dict[Endpoint, Node] = {}
    for backend in nameless:
        if node := next((it for it in free_nodes if it.expected == len(backend.uuids)), None):
            free_nodes.remove(matched.setdefault(backend, node))
    labels = Counter(backend.host for backend in nameless) + Counter({*taken, ""})
    for backend in sorted(nameless, key=lambda it: len(it.uuids)):
        node = matched.get(backend) or (free_nodes.pop(0) if free_nodes else Node(""))
        yield _served(replace(node, name=_name(backend, labels), machine=""), backend)
    for number, node in enumerate(free_nodes, 1):
        yield _unseen(replace(node, name=f"(unseen {number})", machine=""), unseen)


def _name(backend: Endpoint, labels: Mapping[str, int]) -> str:
    if labels[backend.host] == 1 and backend.host:
        return backend.host
    return min(backend.uuids, default=urlsplit(backend.url).netloc)


def _served(node: Node, backend: Endpoint) -> Node:
    return replace(
        node,
        source=Exporter(backend.url),
        known_gpus=tuple(KnownGpu(uuid) for uuid in sorted(backend.uuids)),
        agent=None,
        restart_targets=_IN_A_POD,
        commands=replace(
            _RUNBOOK, stop_work=node.runbook.stop_work, reboot_steps=node.runbook.reboot_steps
        ),
    )


def _unseen(node: Node, finding: Finding) -> Node:
    return replace(node, source=None, agent=None, findings=(finding,), restart_targets=_IN_A_POD)
