"""The metadata of a Kubernetes object: its name, namespace, labels and owners."""

from datetime import datetime

from msgspec import Raw, Struct, field

MARK = "gpuvigil/mark"
KURED = "weave.works/kured-reboot-in-progress"
MACHINE_CONFIG = "machineconfiguration.openshift.io/state"


class ApiObject(Struct, frozen=True, rename="camel"):
    pass


class Owner(ApiObject, frozen=True):
    kind: str
    name: str
    controller: bool = False


class Annotations(ApiObject, frozen=True):
    """Only the annotations that we use, since others can be large."""

    mark: str = field(name=MARK, default="")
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


class Taint(ApiObject, frozen=True):
    key: str
    value: str = ""
    effect: str = ""
