"""Stores the ledger in a ConfigMap. A label on that ConfigMap stops all actions."""

from msgspec import Struct

from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.interfaces import StoredLedger
from gpuvigil.core.text import listed
from gpuvigil.formats.kubernetes.meta import Metadata
from gpuvigil.platforms.kubernetes.client.api import OURS, Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.restart_targets import HANDS_OFF

LEDGER = "ledger.json"


class _ConfigMap(Struct, rename="camel"):
    metadata: Metadata
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


class ConfigMapStore:
    def __init__(self, api: Api, namespace: str, fleet: str = "") -> None:
        self._api, self._namespace = api, namespace
        self._fleet, self._name = fleet, config_map_of(LEDGER, fleet)
        self._path = f"/api/v1/namespaces/{namespace}/configmaps"

    async def load(self) -> StoredLedger:
        try:
            found: _ConfigMap = await self._api.get(
                f"{self._path}/{self._name}", Permission("get", "configmaps"), _ConfigMap
            )
        except ApiError as error:
            if error.status == 404:
                return StoredLedger(None, None, await self._switch_of_all(), self._api.now())
            raise PlatformError(f"cannot read the ledger: {error.with_rule}") from error
        off = found.metadata.labels.get(HANDS_OFF) == "true"
        switch = f"the ConfigMap {self._name} is labelled {HANDS_OFF}=true" if off else None
        switch = switch or await self._switch_of_all()
        revision = found.metadata.resource_version
        return StoredLedger(found.data.get(LEDGER), revision, switch, self._api.now())

    async def save(self, text: str, revision: str | None) -> bool:
        metadata = {"name": self._name, "labels": OURS, "resourceVersion": revision}
        body = {"metadata": metadata, "data": {LEDGER: text}}
        try:
            if revision:
                # A patch keeps the labels that people have put on it.
                await self._api.write("PATCH", f"{self._path}/{self._name}", "configmaps", body)
            else:
                await self._api.write("POST", self._path, "configmaps", body)
        except ApiError as error:
            if error.status == 409:
                return False
            raise PlatformError(f"cannot write the ledger: {error.with_rule}") from None
        return True

    async def read_document(self, name: str) -> bytes | None:
        title = config_map_of(name, self._fleet)
        path, permission = f"{self._path}/{title}", Permission("get", "configmaps")
        try:
            found: _ConfigMap = await self._api.get(path, permission, _ConfigMap)
        except ApiError as error:
            if error.status == 404:
                return None
            raise PlatformError(f"cannot read {title}: {error.with_rule}") from None
        return found.binary_data.get(name)

    async def write_document(self, name: str, data: bytes) -> None:
        title = config_map_of(name, self._fleet)
        body = {"metadata": {"name": title, "labels": OURS}, "binaryData": {name: data}}
        try:
            try:
                await self._api.write("PATCH", f"{self._path}/{title}", "configmaps", body)
            except ApiError as error:
                if error.status != 404:
                    raise
                await self._api.write("POST", self._path, "configmaps", body)
        except ApiError as error:
            raise PlatformError(f"cannot write {title}: {error.with_rule}") from None

    async def has_fleet(self, name: str) -> bool:
        return (await ConfigMapStore(self._api, self._namespace, name).load()).revision is not None

    async def _switch_of_all(self) -> str | None:
        """The label on the ledger without a name stops the watches of all fleets."""
        if not self._fleet:
            return None
        try:
            return (await ConfigMapStore(self._api, self._namespace).load()).switched_off
        except PlatformError as error:
            if isinstance(error.__cause__, ApiError) and error.__cause__.status == 403:
                return None
            raise


def config_map_of(document: str, fleet: str = "") -> str:
    return f"gpuvigil-{document.partition('.')[0]}.{fleet}".removesuffix(".")


async def ledger_namespace(api: Api, fleet: str = "") -> str | None:
    """Find the namespace of the ledger, or return None. Raises InputError."""
    query = {
        "labelSelector": ",".join(f"{key}={value}" for key, value in OURS.items()),
        "fieldSelector": f"metadata.name={config_map_of(LEDGER, fleet)}",
    }
    try:
        found, _ = await api.list(
            "/api/v1/configmaps",
            Permission("list", "configmaps"),
            _ConfigMap,
            lambda it: it.metadata.namespace,
            query,
        )
    except ApiError as error:
        hint = "; give --namespace" if error.status == 403 else ""
        raise InputError(f"cannot find the ledger: {error}{hint}") from None
    if len(found) > 1:
        raise InputError(f"there is a ledger in each of {listed(found)}: choose with --namespace")
    return found[0] if found else None
