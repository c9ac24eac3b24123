"""The objects of DRA: ResourceSlice, DeviceTaintRule and ResourceClaim."""

from gpuvigil.core.model.injection import Toleration
from gpuvigil.formats.kubernetes.meta import ApiObject, Metadata, Taint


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


class DeviceRequest(ApiObject, frozen=True):
    """In v1beta1 a request has these fields itself. Later they are under `exactly`."""

    device_class_name: str = ""
    allocation_mode: str = ""
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    exactly: "DeviceRequest | None" = None


class Devices(ApiObject, frozen=True):
    requests: tuple[DeviceRequest, ...] = ()


class ClaimSpec(ApiObject, frozen=True):
    devices: Devices = Devices()


class AllocatedDevice(DeviceSelector, frozen=True):
    admin_access: bool | None = None


class AllocatedDevices(ApiObject, frozen=True):
    results: tuple[AllocatedDevice, ...] = ()


class Allocation(ApiObject, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()


class ClaimStatus(ApiObject, frozen=True):
    allocation: Allocation | None = None


class ClaimObject(ApiObject, frozen=True):
    spec: ClaimSpec
    metadata: Metadata = Metadata()
    status: ClaimStatus = ClaimStatus()
