"""The Node object."""

from gpuvigil.formats.kubernetes.meta import ApiObject, Condition, Metadata, Taint


class Address(ApiObject, frozen=True):
    type: str
    address: str


class NodeStatus(ApiObject, frozen=True):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()
    addresses: tuple[Address, ...] = ()


class NodeSpec(ApiObject, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeObject(ApiObject, frozen=True):
    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()
