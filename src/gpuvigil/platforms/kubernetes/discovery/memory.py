"""Reads the exporters' memory use from the metrics API, or else from the kubelets."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from gpuvigil.formats.kubernetes.meta import Metadata
from gpuvigil.formats.metrics import rows
from gpuvigil.formats.metrics.fields import value_of
from gpuvigil.formats.quantity import parse_quantity
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts

_LIST_METRICS = Permission("list", "pods", "metrics.k8s.io")
_ASK_KUBELET = Permission("get", "nodes/proxy")
_AT_A_TIME = 16


class _Usage(Struct):
    name: str
    usage: dict[str, str] = {}


class _PodMetrics(Struct):
    metadata: Metadata
    containers: list[_Usage] = []


async def exporter_memory(api: Api, pods: Sequence[PodFacts]) -> dict[str, float]:
    """Return working sets in bytes, by node. Empty if we can read neither source."""
    with suppress(ApiError):
        return await _from_metrics_api(api, pods)
    used: dict[str, float] = {}
    # Each batch is spread over the fleet. If none of its kubelets answers, the others will not.
    batches = -(-len(pods) // _AT_A_TIME)
    for batch in (pods[start::batches] for start in range(batches)):
        answers = await asyncio.gather(*(_from_kubelet(api, pod) for pod in batch))
        if not used and all(isinstance(it, ApiError) for it in answers):
            break
        used |= {
            pod.node: it for pod, it in zip(batch, answers, strict=True) if isinstance(it, float)
        }
    return used


async def _from_metrics_api(api: Api, pods: Sequence[PodFacts]) -> dict[str, float]:
    nodes = {(pod.namespace, pod.name, pod.status.name): pod.node for pod in pods}
    used = {}
    for namespace, selector in {(pod.namespace, pod.found_by) for pod in pods}:
        path = f"/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods"
        listed, _ = await api.list(
            path, _LIST_METRICS, _PodMetrics, lambda it: it, {"labelSelector": selector}
        )
        for pod in listed:
            for container in pod.containers:
                node = nodes.get((namespace, pod.metadata.name, container.name))
                if node and (amount := parse_quantity(container.usage.get("memory", ""))):
                    used[node] = amount
    return used


async def _from_kubelet(api: Api, pod: PodFacts) -> float | ApiError | None:
    try:
        page = await api.read(f"/api/v1/nodes/{pod.node}/proxy/metrics/resource", _ASK_KUBELET)
    except ApiError as error:
        return error
    wanted = {"namespace": pod.namespace, "pod": pod.name, "container": pod.status.name}
    for line in page.decode(errors="replace").splitlines():
        row = line.startswith("container_memory_working_set_bytes{") and rows.read_row(line)
        if row and wanted.items() <= row[0].items():
            return value_of(row[1])
    return None
