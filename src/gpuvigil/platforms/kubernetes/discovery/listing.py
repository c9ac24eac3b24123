"""Lists the Nodes, Pods and ResourceSlices that an inventory needs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.formats.kubernetes.dra import SliceObject
from gpuvigil.formats.kubernetes.nodes import NodeObject
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.inventory import Facts
from gpuvigil.platforms.kubernetes.discovery.nodes import NodeFacts, node_facts
from gpuvigil.platforms.kubernetes.discovery.pods import PodFacts, pod_facts, selectors
from gpuvigil.platforms.kubernetes.discovery.slices import DRIVER, SliceFacts, slice_facts

Kept = TypeVar("Kept")

DRA = "resource.k8s.io"
_LIST_SLICES = Permission("list", "resourceslices", DRA)
_SLICE_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")


@dataclass(frozen=True)
class Collection(Generic[Kept]):
    path: str
    permission: Permission
    shape: type[Any]
    keep: Callable[[Any], Kept | None]
    query: Mapping[str, str] = field(default_factory=dict)

    node_field: str = "spec.nodeName"

    async def by_uid(self, api: Api, node: str | None = None) -> tuple[dict[str, Kept], str]:
        """Return the objects by UID, and the list's version. With `node`, only that node's."""

        def keyed(item: Any) -> tuple[str, Kept] | None:
            kept = self.keep(item)
            return None if kept is None else (item.metadata.uid, kept)

        query = dict(self.query)
        if node:
            fields = (query.get("fieldSelector"), f"{self.node_field}={node}")
            query["fieldSelector"] = ",".join(filter(None, fields))
        pairs, version = await api.list(self.path, self.permission, self.shape, keyed, query)
        return dict(pairs), version

    async def list(self, api: Api, node: str | None = None) -> list[Kept]:
        return [*(await self.by_uid(api, node))[0].values()]


NODES = Collection[NodeFacts](
    "/api/v1/nodes", Permission("list", "nodes"), NodeObject, node_facts, node_field="metadata.name"
)


def pod_collections(exporter_selector: str | None) -> list[Collection[PodFacts]]:
    """Return the pod lists to read.

    The user's selector replaces the exporter labels that we know.
    """

    def unless_replaced(pod: PodObject) -> PodFacts | None:
        facts = pod_facts(pod)
        return None if exporter_selector and facts and facts.role is Role.EXPORTER else facts

    def matching(
        selector: str, keep: Callable[[PodObject], PodFacts | None]
    ) -> Collection[PodFacts]:
        query = {"labelSelector": selector}
        return Collection("/api/v1/pods", Permission("list", "pods"), PodObject, keep, query)

    known = [matching(it, unless_replaced) for it in selectors(not exporter_selector)]
    if not exporter_selector:
        return known
    chosen = partial(pod_facts, exporter_selector=exporter_selector)
    return [*known, matching(exporter_selector, chosen)]


class _Version(Struct):
    version: str


class _Group(Struct):
    versions: list[_Version]


async def served_versions(api: Api, permission: Permission) -> set[str]:
    """Return the versions of the DRA API group. Empty if the cluster does not have it."""
    try:
        return {it.version for it in (await api.get(f"/apis/{DRA}", permission, _Group)).versions}
    except ApiError as error:
        if error.status == 404:
            return set()
        raise


async def slice_collection(api: Api) -> Collection[SliceFacts] | None:
    """Return the ResourceSlices in the newest served version, or None without DRA."""
    served = await served_versions(api, _LIST_SLICES)
    version = next((it for it in _SLICE_VERSIONS if it in served), None)
    path, query = (
        f"/apis/{DRA}/{version}/resourceslices",
        {"fieldSelector": f"spec.driver={DRIVER}"},
    )
    return Collection(path, _LIST_SLICES, SliceObject, slice_facts, query) if version else None


def distinct(pods: Iterable[PodFacts]) -> list[PodFacts]:
    """Remove duplicates, since a pod can match several selectors."""
    return list({pod.uid: pod for pod in pods}.values())


async def list_facts(api: Api, exporter_selector: str | None, node: str | None = None) -> Facts:
    """List everything once. A missing permission skips one list. An unreachable server ends all."""
    nodes: list[NodeFacts] | Finding
    pods: list[PodFacts] | Finding
    slices: list[SliceFacts] | Finding
    try:
        nodes = await NODES.list(api, node)
    except ApiError as error:
        nodes = error.finding
        if error.status != 403:
            return Facts(nodes)
    try:
        lists = [
            await collection.list(api, node) for collection in pod_collections(exporter_selector)
        ]
        pods = distinct(pod for each in lists for pod in each)
    except ApiError as error:
        if error.status == 400 and exporter_selector:
            raise InputError(f"--exporter-selector: {error}") from None
        pods = error.finding
    try:
        collection = await slice_collection(api)
        slices = await collection.list(api, node) if collection else []
    except ApiError as error:
        # From 1.33, v1alpha3 can be served without slices.
        slices = [] if error.status == 404 else error.finding
    return Facts(nodes, pods, slices)
