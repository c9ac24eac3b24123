"""DeviceTaintRules on the API server: whether they work at all, and writing them."""

import re

from msgspec import Struct

from gpuvigil.formats.kubernetes.dra import RuleObject
from gpuvigil.platforms.kubernetes.actions.taints import Rule, body_of, rule_facts
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError, Permission
from gpuvigil.platforms.kubernetes.discovery.listing import DRA, Collection, served_versions

_RESOURCE = "devicetaintrules"
_LIST = Permission("list", _RESOURCE, DRA)
_VERSIONS = ("v1", "v1beta2", "v1alpha3")
_GATE = re.compile(rb'kubernetes_feature_enabled\{name="(DRADeviceTaint(?:s|Rules))".*\} (\d)')
_METRICS_PATIENCE, _METRICS_TRIES = 30.0, 3


class _Resource(Struct):
    name: str


class _Resources(Struct):
    resources: list[_Resource]


class RulesApi:
    """Methods raise ApiError. Who `lifts_only` need not know whether rules work."""

    def __init__(self, api: Api, removes_only: bool = False) -> None:
        self.flaw: str | None = None
        """Why rules would keep no work away here. Known once `locate` has run."""
        self._api = api
        self._removes_only = removes_only
        self._version = ""
        self._gates: dict[bytes, bytes] = {}
        self._failures = 0

    async def locate(self) -> Collection[Rule] | None:
        self._version = await self._served_version()
        if not self._version:
            self.flaw = "the cluster does not serve DeviceTaintRules"
            return None
        self.flaw = None if self._removes_only else await self._gate_flaw()
        return Collection(self._path, _LIST, RuleObject, rule_facts)

    async def create(self, rule: Rule) -> bool:
        """False if it was there already."""
        # Without this, a field that the server does not know is dropped, selector and all.
        strict = {"fieldValidation": "Strict"}
        body = body_of(rule, self._version)
        return await self._write("POST", self._path, body, strict, unless=(409,))

    async def delete(self, rule: Rule) -> bool:
        """False if it was gone already."""
        options = {"preconditions": {"uid": rule.uid}}
        return await self._write("DELETE", f"{self._path}/{rule.name}", options, {}, (404, 409))

    @property
    def _path(self) -> str:
        return f"/apis/{DRA}/{self._version}/{_RESOURCE}"

    async def _write(
        self, method: str, path: str, body: object, query: dict[str, str], unless: tuple[int, ...]
    ) -> bool:
        try:
            await self._api.write(method, path, _RESOURCE, body, DRA, query)
        except ApiError as error:
            if error.status not in unless:
                raise
            return False
        return True

    async def _served_version(self) -> str:
        served = await served_versions(self._api, _LIST)
        for version in filter(served.__contains__, _VERSIONS):
            found = await self._api.get(f"/apis/{DRA}/{version}", _LIST, _Resources)
            if any(resource.name == _RESOURCE for resource in found.resources):
                return version
        return ""

    async def _gate_flaw(self) -> str | None:
        """With the gate off the server still takes rules, and the scheduler ignores them."""
        trouble = await self._read_gates()
        if off := [name.decode() for name, state in self._gates.items() if state == b"0"]:
            return f"the feature gate {off[0]} is off"
        if self._gates or self._version == "v1":
            return None
        return f"we cannot tell from the API server's /metrics that rules are in force: {trouble}"

    async def _read_gates(self) -> str:
        """Gives the reason if there are none. The page can have hundreds of MiB."""

        def note(line: bytes) -> None:
            if gate := _GATE.match(line):
                self._gates[gate[1]] = gate[2]

        try:
            await self._api.read_lines(
                "/metrics", Permission("get", "/metrics"), _METRICS_PATIENCE, note
            )
        except ApiError as error:
            self._failures += 1
            # A failure that passes is no reason to cordon. One that lasts must not stop all marks.
            may_pass = error.status not in (403, 404) and self._failures < _METRICS_TRIES
            if may_pass and not self._gates and self._version != "v1":
                raise
            return str(error)
        self._failures = 0
        return "it names no such feature gate"
