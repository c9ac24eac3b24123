"""Stores the ledger in a ConfigMap. A label on that ConfigMap stops all actions."""

from msgspec import Struct

from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.interfaces import StoredLedger
from gpuvigil.core.text import listed
from gpuvigil.formats.kubernetes.meta import Metadata
from gpuvigil.platforms.kubernetes.client.api import OURS, Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.restart_targets import HANDS_OFF

NAME = "gpuvigil-ledger"
_KEY = "ledger.json"


class _ConfigMap(Struct, rename="camel"):
    metadata: Metadata
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


class ConfigMapStore:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._path = f"/api/v1/namespaces/{namespace}/configmaps"

    async def load(self) -> StoredLedger:
        try:
            found: _ConfigMap = await self._api.get(
                f"{self._path}/{NAME}", Permission("get", "configmaps"), _ConfigMap
            )
        except ApiError as error:
            if error.status == 404:
                return StoredLedger(None, None, time=self._api.now())
            raise PlatformError(f"cannot read the ledger: {error.with_rule}") from None
        off = found.metadata.labels.get(HANDS_OFF) == "true"
        switch = f"the ConfigMap {NAME} is labelled {HANDS_OFF}=true" if off else None
        revision = found.metadata.resource_version
        return StoredLedger(found.data.get(_KEY), revision, switch, self._api.now())

    async def save(self, text: str, revision: str | None) -> bool:
        metadata = {"name": NAME, "labels": OURS, "resourceVersion": revision}
        body = {"metadata": metadata, "data": {_KEY: text}}
        try:
            if revision:
                # A patch keeps the labels that people have put on it.
                await self._api.write("PATCH", f"{self._path}/{NAME}", "configmaps", body)
            else:
                await self._api.write("POST", self._path, "configmaps", body)
        except ApiError as error:
            if error.status == 409:
                return False
            raise PlatformError(f"cannot write the ledger: {error.with_rule}") from None
        return True

    async def read_document(self, name: str) -> bytes | None:
        path, permission = f"{self._path}/{config_map_of(name)}", Permission("get", "configmaps")
        try:
            found: _ConfigMap = await self._api.get(path, permission, _ConfigMap)
        except ApiError as error:
            if error.status == 404:
                return None
            raise PlatformError(f"cannot read {config_map_of(name)}: {error.with_rule}") from None
        return found.binary_data.get(name)

    async def write_document(self, name: str, data: bytes) -> None:
        title = config_map_of(name)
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


def config_map_of(document: str) -> str:
    return f"gpuvigil-{document.partition('.')[0]}"


async def ledger_namespace(api: Api) -> str | None:
    """Find the namespace of the ledger, or return None. Raises InputError."""
    query = {
        "labelSelector": ",".join(f"{key}={value}" for key, value in OURS.items()),
        "fieldSelector": f"metadata.name={NAME}",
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
