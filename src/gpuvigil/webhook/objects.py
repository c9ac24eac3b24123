"""The parts of pods and claims that we read, and the changes that we ask for."""

from typing import Any

from msgspec import Struct

from gpuvigil.core.model.injection import Toleration


class ApiObject(Struct, frozen=True, rename="camel"):
    pass


class Owner(ApiObject, frozen=True):
    kind: str
    name: str


class Metadata(ApiObject, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()


class Named(ApiObject, frozen=True):
    name: str


class Variable(ApiObject, frozen=True):
    name: str
    value: str = ""


class Exec(ApiObject, frozen=True):
    command: tuple[str, ...] = ()


class HttpGet(ApiObject, frozen=True):
    path: str = ""


class Probe(ApiObject, frozen=True):
    exec: Exec = Exec()
    http_get: HttpGet = HttpGet()


class Container(ApiObject, frozen=True):
    name: str
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    resources: dict[str, Any] = {}
    security_context: dict[str, Any] = {}
    liveness_probe: Probe = Probe()

    def variable(self, name: str) -> str:
        """Empty also if its value comes from elsewhere."""
        return next((it.value for it in reversed(self.env) if it.name == name), "")


class PodSpec(ApiObject, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[Named, ...] = ()
    image_pull_secrets: tuple[Named, ...] = ()
    runtime_class_name: str = ""
    security_context: dict[str, Any] = {}


class Pod(ApiObject, frozen=True):
    spec: PodSpec
    metadata: Metadata = Metadata()


class DeviceRequest(ApiObject, frozen=True):
    """In v1beta1 a request has these fields itself. Later they are under `exactly`."""

    device_class_name: str = ""
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    exactly: "DeviceRequest | None" = None


class Devices(ApiObject, frozen=True):
    requests: tuple[DeviceRequest, ...] = ()


class ClaimSpec(ApiObject, frozen=True):
    devices: Devices = Devices()


class Claim(ApiObject, frozen=True):
    spec: ClaimSpec
    metadata: Metadata = Metadata()


Operation = dict[str, Any]
"""One step of a JSON patch."""


class Changes(Struct, frozen=True):
    patch: tuple[Operation, ...] = ()
    warnings: tuple[str, ...] = ()

    def __add__(self, other: "Changes") -> "Changes":
        return Changes(self.patch + other.patch, self.warnings + other.warnings)


def put(path: str, value: object) -> Changes:
    return Changes(({"op": "add", "path": path, "value": value},))


def append(path: str, value: object, is_first: bool) -> Changes:
    """An empty list is left out of an object, so the first item has to bring it."""
    return put(path, [value]) if is_first else put(f"{path}/-", value)


def warn(text: str) -> Changes:
    return Changes(warnings=(text,))
