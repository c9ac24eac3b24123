"""Creates and deletes DeviceTaintRules, and checks whether the cluster enforces them."""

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
    """Methods raise ApiError. With `removes_only`, the feature gates are not checked."""

    def __init__(self, api: Api, removes_only: bool = False) -> None:
        self.flaw: str | None = None
        """Why the scheduler would ignore rules in this cluster. Set by `locate`."""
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
        """Create the rule. Return False if it already exists."""
        # Without this, the server drops a field that it does not know, even the device selector.
        strict = {"fieldValidation": "Strict"}
        body = body_of(rule, self._version)
        return await self._write("POST", self._path, body, strict, unless=(409,))

    async def delete(self, rule: Rule) -> bool:
        """Delete the rule. Return False if it was already gone."""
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
        """Check the feature gates.

        With one off, the server accepts rules but they have no effect.
        """
        trouble = await self._read_gates()
        if off := [name.decode() for name, state in self._gates.items() if state == b"0"]:
            return f"the feature gate {off[0]} is off"
        if self._gates or self._version == "v1":
            return None
        return (
            f"the API server's /metrics does not show that DeviceTaintRules are enabled: {trouble}"
        )

    async def _read_gates(self) -> str:
        """Read the gates from /metrics, which can be very large. Return why there may be none."""

        def note(line: bytes) -> None:
            if gate := _GATE.match(line):
                self._gates[gate[1]] = gate[2]

        try:
            await self._api.read_lines(
                "/metrics", Permission("get", "/metrics"), _METRICS_PATIENCE, note
            )
        except ApiError as error:
            self._failures += 1
            # Do not cordon because of a short failure. After several failures, fall back to a
            # cordon.
            may_pass = error.status not in (403, 404) and self._failures < _METRICS_TRIES
            if may_pass and not self._gates and self._version != "v1":
                raise
            return str(error)
        self._failures = 0
        return "it names no such feature gate"
