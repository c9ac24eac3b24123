"""The parts of Kubernetes objects that we read. The decoder skips all the rest."""

from datetime import datetime

from msgspec import Raw, Struct, field

from gpuvigil.platforms.kubernetes.actions import owner_annotation

KURED = "weave.works/kured-reboot-in-progress"
MACHINE_CONFIG = "machineconfiguration.openshift.io/state"


class ApiObject(Struct, frozen=True, rename="camel"):
    pass


class Owner(ApiObject, frozen=True):
    kind: str
    name: str
    controller: bool = False


class Annotations(ApiObject, frozen=True):
    mark: str = field(name=owner_annotation.KEY, default="")
    kured: str = field(name=KURED, default="")
    machine_config: str = field(name=MACHINE_CONFIG, default="")


class Metadata(ApiObject, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: Annotations = Annotations()
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    owner_references: tuple[Owner, ...] = ()
    managed_fields: Raw = Raw(b"[]")


class Condition(ApiObject, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Address(ApiObject, frozen=True):
    type: str
    address: str


class NodeStatus(ApiObject, frozen=True):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()
    addresses: tuple[Address, ...] = ()


class Taint(ApiObject, frozen=True):
    key: str
    value: str = ""
    effect: str = ""


class NodeSpec(ApiObject, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeObject(ApiObject, frozen=True):
    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class Variable(ApiObject, frozen=True):
    name: str
    value: str = ""


class Port(ApiObject, frozen=True):
    container_port: int
    name: str = ""


class Endpoint(ApiObject, frozen=True):
    port: int | str
    scheme: str = ""


class Exec(ApiObject, frozen=True):
    command: tuple[str, ...] = ()


class Probe(ApiObject, frozen=True):
    exec: Exec = Exec()
    http_get: Endpoint | None = None
    tcp_socket: Endpoint | None = None


class Resources(ApiObject, frozen=True):
    limits: dict[str, str] = {}


class Container(ApiObject, frozen=True):
    name: str
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    ports: tuple[Port, ...] = ()
    readiness_probe: Probe = Probe()
    liveness_probe: Probe = Probe()
    resources: Resources = Resources()


class InitContainer(ApiObject, frozen=True):
    name: str
    image: str = ""


class PodSpec(ApiObject, frozen=True):
    containers: tuple[Container, ...]
    init_containers: tuple[InitContainer, ...] = ()
    node_name: str = ""
    host_network: bool = False
    affinity: Raw = Raw(b"{}")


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


class PodObject(ApiObject, frozen=True):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus = PodStatus()


class Attribute(ApiObject, frozen=True):
    string: str = ""


class DeviceBody(ApiObject, frozen=True):
    attributes: dict[str, Attribute] = {}
    taints: tuple[Taint, ...] = ()


class SliceDevice(DeviceBody, frozen=True):
    name: str = ""
    basic: DeviceBody | None = None
    """Up to v1beta1 the body is nested here."""


class Pool(ApiObject, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(ApiObject, frozen=True):
    driver: str
    pool: Pool
    node_name: str = ""
    devices: tuple[SliceDevice, ...] | None = None


class SliceObject(ApiObject, frozen=True):
    metadata: Metadata
    spec: SliceSpec


class DeviceSelector(ApiObject, frozen=True):
    driver: str = ""
    pool: str = ""
    device: str = ""


class RuleSpec(ApiObject, frozen=True):
    taint: Taint
    device_selector: DeviceSelector | None = None


class RuleObject(ApiObject, frozen=True):
    metadata: Metadata
    spec: RuleSpec
