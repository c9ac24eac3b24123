"""The Pod object."""

from datetime import datetime
from typing import Any

from msgspec import Raw, field

from gpuvigil.formats.kubernetes.meta import ApiObject, Condition, Metadata


class Variable(ApiObject, frozen=True):
    name: str
    value: str = ""


class Port(ApiObject, frozen=True):
    container_port: int
    name: str = ""


class Endpoint(ApiObject, frozen=True):
    port: int | str = 0
    path: str = ""
    scheme: str = ""


class Exec(ApiObject, frozen=True):
    command: tuple[str, ...] = ()


class Probe(ApiObject, frozen=True):
    exec: Exec = Exec()
    http_get: Endpoint | None = None
    tcp_socket: Endpoint | None = None


class Container(ApiObject, frozen=True):
    name: str
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    ports: tuple[Port, ...] = ()
    readiness_probe: Probe = Probe()
    liveness_probe: Probe = Probe()
    resources: dict[str, Any] = {}
    security_context: dict[str, Any] = {}

    def variable(self, name: str) -> str:
        """Return a variable's value. Empty if it comes from `valueFrom`."""
        return next((it.value for it in reversed(self.env) if it.name == name), "")


class InitContainer(ApiObject, frozen=True):
    name: str
    image: str = ""


class SecretName(ApiObject, frozen=True):
    name: str


class ClaimName(ApiObject, frozen=True):
    resource_claim_name: str = ""


class Toleration(ApiObject, frozen=True):
    key: str = ""
    operator: str = ""
    effect: str = ""

    def tolerates(self, key: str) -> bool:
        """For a NoSchedule taint with no value."""
        is_any = not self.key and self.operator == "Exists"
        return (is_any or self.key == key) and self.effect in ("", "NoSchedule")


class PodSpec(ApiObject, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[InitContainer, ...] = ()
    node_name: str = ""
    host_network: bool = False
    affinity: Raw = Raw(b"{}")
    image_pull_secrets: tuple[SecretName, ...] = ()
    runtime_class_name: str = ""
    security_context: dict[str, Any] = {}
    resource_claims: tuple[ClaimName, ...] = ()
    restart_policy: str = "Always"
    tolerations: tuple[Toleration, ...] = ()


class Running(ApiObject, frozen=True):
    started_at: datetime | None = None


class Waiting(ApiObject, frozen=True):
    reason: str = ""


class Terminated(ApiObject, frozen=True):
    exit_code: int = 0
    message: str = ""
    reason: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(ApiObject, frozen=True):
    running: Running | None = None
    waiting: Waiting | None = None
    terminated: Terminated | None = None


class ContainerStatus(ApiObject, frozen=True):
    name: str
    ready: bool = False
    restart_count: int = 0
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class PodStatus(ApiObject, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    pod_ip: str = field(name="podIP", default="")
    start_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimName, ...] = ()


class PodObject(ApiObject, frozen=True):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus = PodStatus()

    @property
    def has_a_gpu_limit(self) -> bool:
        limits = (it.resources.get("limits") or {} for it in self.spec.containers)
        return any(
            name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) and str(count) != "0"
            for each in limits
            for name, count in each.items()
        )

    @property
    def claim_names(self) -> list[str]:
        claims = (*self.spec.resource_claims, *self.status.resource_claim_statuses)
        return [it.resource_claim_name for it in claims if it.resource_claim_name]
