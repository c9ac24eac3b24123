"""The metadata of a Kubernetes object: its name, namespace, labels and owners."""

from datetime import datetime

from msgspec import Raw, Struct, field

MARK = "gpuvigil/mark"
KURED = "weave.works/kured-reboot-in-progress"
MACHINE_CONFIG = "machineconfiguration.openshift.io/state"
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_DO_NOT_DISRUPT, _DO_NOT_EVICT = "karpenter.sh/do-not-disrupt", "karpenter.sh/do-not-evict"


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
    mirror: str = field(name="kubernetes.io/config.mirror", default="")
    safe_to_evict: str = field(name=_SAFE_TO_EVICT, default="")
    do_not_disrupt: str = field(name=_DO_NOT_DISRUPT, default="")
    do_not_evict: str = field(name=_DO_NOT_EVICT, default="")

    @property
    def against_eviction(self) -> str:
        """The annotation with which a pod asks an autoscaler not to evict it."""
        if self.safe_to_evict.lower() == "false":
            return f"{_SAFE_TO_EVICT}=false"
        karpenter = {_DO_NOT_DISRUPT: self.do_not_disrupt, _DO_NOT_EVICT: self.do_not_evict}
        return next((key for key, it in karpenter.items() if it.lower() not in ("", "false")), "")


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
