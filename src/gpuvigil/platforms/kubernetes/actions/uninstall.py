"""Removes what a watch has created in a cluster, and prints what has to stay."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.health.fault_names import described
from gpuvigil.core.model import injection
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.remediation.quarantine import with_orphan_marks
from gpuvigil.core.text import counted, listed
from gpuvigil.formats.kubernetes.lease import LeaseObject
from gpuvigil.formats.kubernetes.nodes import NodeObject
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.formats.text import UnreadableError
from gpuvigil.platforms.kubernetes.actions import owner_annotation
from gpuvigil.platforms.kubernetes.actions.device_snapshot import listed_snapshot
from gpuvigil.platforms.kubernetes.actions.isolator import KubernetesIsolator
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.nodes import HEALTHY
from gpuvigil.platforms.kubernetes.state import lease, store
from gpuvigil.storage.counts_json import COUNTS
from gpuvigil.storage.history_json import HEAD, PARTS
from gpuvigil.storage.ledger_json import read_ledger
from gpuvigil.storage.links_json import LINKS
from gpuvigil.storage.status_json import STATUS

_WATCH_PODS = {
    "labelSelector": "app.kubernetes.io/name=gpuvigil,app.kubernetes.io/component=watch",
    "fieldSelector": "status.phase!=Failed,status.phase!=Succeeded",
}
_LIST_PODS = Permission("list", "pods")
_LEASES = "coordination.k8s.io"
_POLL = 0.5


class Uninstall:
    """Each step can be repeated, so running it again finishes an interrupted uninstall."""

    def __init__(self, api: Api, namespace: str, fleet: str, say: Callable[[str], None]) -> None:
        self._fleet = fleet
        self._api = api
        self._namespace = namespace
        self._say = say
        self._rules = RulesApi(api, removes_only=True)
        self._take_snapshot = partial(listed_snapshot, api, self._rules)

    async def run(self, patience: float, remove_marks: bool) -> bool:
        """Return False if a mark could not be removed. Raises PlatformError."""
        try:
            removed_all = True
            # The nodes may belong to other fleets, whose watches still run.
            if self._fleet:
                await self._remove_lease()
            else:
                await self._wait_for_pods_to_stop(patience)
                await self._remove_lease()
                removed_all = await self._reconcile_marks(remove_marks)
                await self._remove_informing_taints()
                await self._remove_conditions()
            config_maps = f"/api/v1/namespaces/{self._namespace}/configmaps"
            for document in (STATUS, COUNTS, LINKS, HEAD, *PARTS):
                path = f"{config_maps}/{store.config_map_of(document, self._fleet)}"
                await self._write_if_there("DELETE", path, "configmaps", {})
            # Delete the ledger last, because it says which marks are still needed.
            ledger = f"{config_maps}/{store.config_map_of(store.LEDGER, self._fleet)}"
            if await self._write_if_there("DELETE", ledger, "configmaps", {}):
                self._say("Removed the ledger")
            await self._name_gated_pods()
        except ApiError as error:
            raise PlatformError(error.with_rule) from None
        return removed_all

    async def _wait_for_pods_to_stop(self, patience: float) -> None:
        path, give_up = f"/api/v1/namespaces/{self._namespace}/pods", time.monotonic() + patience
        while True:
            names, _ = await self._api.list(path, _LIST_PODS, PodObject, _if_alive, _WATCH_PODS)
            if not names:
                return
            if time.monotonic() > give_up:
                raise PlatformError(
                    f"a watch still runs in {listed(names)}, and would create everything again: "
                    "stop it first, as `helm uninstall` does"
                )
            await asyncio.sleep(_POLL)

    async def _remove_lease(self) -> None:
        """Delete the Lease, unless a watch outside this namespace still renews it."""
        name = lease.lease_name(self._fleet)
        path = f"/apis/{_LEASES}/v1/namespaces/{self._namespace}/leases/{name}"
        try:
            found: LeaseObject = await self._api.get(
                path, Permission("get", "leases", _LEASES), LeaseObject
            )
            if found.spec.holder_identity:
                await asyncio.sleep(found.spec.lease_duration_seconds)
            unchanged = {"preconditions": {"resourceVersion": found.metadata.resource_version}}
            await self._api.write("DELETE", path, "leases", unchanged, _LEASES)
        except ApiError as error:
            if error.status == 409:
                raise PlatformError("a watch still holds the lease: stop it first") from None
            if error.status != 404:
                raise
        else:
            self._say("Removed the lease")

    async def _reconcile_marks(self, remove_marks: bool) -> bool:
        isolator = KubernetesIsolator(self._api, self._rules, self._take_snapshot)
        isolation = await isolator.isolation_state()
        ledger = with_orphan_marks(await self._ledger(), isolation, time.time())
        kept, removed_all = False, True
        for name, its_marks in isolator.marks().items():
            reasons = [described(fault) for fault in ledger.held(name)]
            reasons += [isolation.blockers[name].detail] if name in isolation.blockers else []
            if reasons and its_marks and not remove_marks:
                self._say(f"{name}: kept {', '.join(its_marks)}: {'; '.join(reasons)}")
                kept = True
                continue
            try:
                async for change in isolator.reconcile(name, ()):
                    self._say(f"{name}: {change.detail}")
            except PlatformError as error:
                self._say(f"{name}: a mark could not be removed: {error}")
                removed_all = False
        if kept:
            command = f"gpuvigil uninstall --namespace {self._namespace} --lift-marks"
            self._say(f"To remove the kept marks, install a new watch or run `{command}`")
        return removed_all

    async def _ledger(self) -> Ledger:
        """Read the ledger. If it is unreadable, every mark counts as still needed."""
        try:
            return read_ledger((await store.ConfigMapStore(self._api, self._namespace).load()).text)
        except UnreadableError:
            return Ledger()

    async def _remove_informing_taints(self) -> None:
        for rule in (await self._take_snapshot()).rules:
            if rule.mark and not rule.fault:
                await self._rules.delete(rule)

    async def _remove_conditions(self) -> None:
        names, _ = await self._api.list(
            "/api/v1/nodes", Permission("list", "nodes"), NodeObject, _if_we_set_its_condition
        )
        removal = {"status": {"conditions": [{"type": HEALTHY, "$patch": "delete"}]}}
        for name in names:
            path = f"/api/v1/nodes/{name}/status"
            await self._write_if_there("PATCH", path, "nodes/status", removal)
        if names:
            self._say(f"Removed the condition {HEALTHY} from {counted(len(names), 'node')}")

    async def _name_gated_pods(self) -> None:
        query = {"labelSelector": "app"}
        gated, _ = await self._api.list("/api/v1/pods", _LIST_PODS, PodObject, _if_gated, query)
        if gated:
            self._say(
                "These pods keep the gpuvigil gate, and need its image, until they are replaced:"
            )
        for title in gated:
            self._say(f"  {title}")

    async def _write_if_there(self, method: str, path: str, resource: str, body: object) -> bool:
        try:
            await self._api.write(method, path, resource, body, patch="strategic-merge-patch")
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True


def _if_alive(pod: PodObject) -> str | None:
    """Return the pod's name unless it is past its deletion time.

    On a dead node it stays for ever.
    """
    deadline = pod.metadata.deletion_timestamp
    return None if deadline and deadline < datetime.now(UTC) else pod.metadata.name


def _if_gated(pod: PodObject) -> str | None:
    gated = injection.has_gate(it.name for it in pod.spec.init_containers)
    return f"{pod.metadata.namespace}/{pod.metadata.name}" if gated else None


def _if_we_set_its_condition(node: NodeObject) -> str | None:
    """Return the node's name if we wrote its condition. Another tool may use the same type."""
    managers = msgspec.json.decode(node.metadata.managed_fields, type=list[dict[str, Any]])
    ours = (
        it.get("fieldsV1", {}) for it in managers if it.get("manager") == owner_annotation.MANAGER
    )
    key = f'k:{{"type":"{HEALTHY}"}}'
    is_ours = any(key in it.get("f:status", {}).get("f:conditions", {}) for it in ours)
    return node.metadata.name if is_ours else None
