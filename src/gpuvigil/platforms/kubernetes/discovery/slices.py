"""Reads the GPUs and taints that NVIDIA's DRA driver publishes in ResourceSlices."""

import sys
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.gpu_name import GpuName
from gpuvigil.core.model.inventory import KnownGpu
from gpuvigil.core.sharing import shared
from gpuvigil.core.text import slot_of
from gpuvigil.formats.kubernetes.dra import Pool, SliceDevice, SliceObject
from gpuvigil.formats.kubernetes.meta import Taint

DRIVER = "gpu.nvidia.com"

_REMEDY = (
    "Reboot the node. If you only reset the GPU and do not reboot, also restart the DRA driver's "
    "kubelet plugin, which keeps its taint until then."
)


class DeviceFacts(Struct, frozen=True):
    name: str
    uuid: str
    """The UUID of the physical GPU."""
    model: str
    vfio: bool
    taints: tuple[Taint, ...]
    pool: str
    pci: str
    instance: str
    """A MIG device's own UUID, where it has one."""


class SliceFacts(Struct, frozen=True):
    name: str
    node: str
    pool: Pool
    devices: tuple[DeviceFacts, ...]


class ResourceSliceIndex(Struct, frozen=True):
    gpus: tuple[KnownGpu, ...] = ()
    passed_through: int = 0
    complete: bool = False
    findings: tuple[Finding, ...] = ()


def slice_facts(resource_slice: SliceObject) -> SliceFacts | None:
    spec = resource_slice.spec
    if spec.driver != DRIVER:
        return None
    devices = tuple(_device_facts(device, spec.pool.name) for device in spec.devices or ())
    return SliceFacts(
        resource_slice.metadata.name, spec.node_name or spec.pool.name, spec.pool, devices
    )


def _device_facts(device: SliceDevice, pool: str) -> DeviceFacts:
    body = device.basic or device
    text = {name.removeprefix(f"{DRIVER}/"): it.string for name, it in body.attributes.items()}
    uuid = text.get("parentUUID" if text.get("type") == "mig" else "uuid", "")
    own_taints = tuple(taint for taint in body.taints if taint.key.startswith(f"{DRIVER}/"))
    vfio = text.get("type") == "vfio"
    pci = slot_of(text.get("resource.kubernetes.io/pciBusID") or text.get("pcieBusID", ""))
    instance = text.get("uuid", "") if text.get("type") == "mig" else ""
    model = sys.intern(text.get("productName", ""))
    return DeviceFacts(
        shared(device.name), sys.intern(uuid), model, vfio, own_taints, pool, shared(pci), instance
    )


def current_devices(slices: Sequence[SliceFacts]) -> list[DeviceFacts]:
    return [device for it in _newest(slices) for device in it.devices]


def _newest(slices: Sequence[SliceFacts]) -> list[SliceFacts]:
    """Return one node's slices of the newest generation. Older ones exist during an update."""
    newest = max((it.pool.generation for it in slices), default=0)
    return [it for it in slices if it.pool.generation == newest]


def index_slices(slices: Sequence[SliceFacts]) -> ResourceSliceIndex:
    if not slices:
        return shared(ResourceSliceIndex())
    current, devices = _newest(slices), current_devices(slices)
    # One GPU can be listed whole, as MIG devices and for passthrough at the same time.
    gpus = {
        _gpu_key(it): KnownGpu(it.uuid, it.model, dra_device=_whole_gpu(it))
        for it in devices
        if not it.vfio
    }
    return ResourceSliceIndex(
        tuple(gpus.values()),
        len({_gpu_key(it) for it in devices if it.vfio} - gpus.keys()),
        complete=len(current) >= current[0].pool.resource_slice_count,
        findings=tuple(dict.fromkeys(_taint_findings(devices, len(gpus)))),
    )


def _gpu_key(device: DeviceFacts) -> str:
    return device.uuid or _whole_gpu(device)


def _whole_gpu(device: DeviceFacts) -> str:
    return sys.intern(device.name.partition("-mig-")[0])


def _taint_findings(devices: Sequence[DeviceFacts], gpus: int) -> Iterator[Finding]:
    for device in devices:
        for taint in device.taints:
            kind, uuid = taint.key.removeprefix(f"{DRIVER}/"), device.uuid or None
            what = f"{taint.key}={taint.value}".removesuffix("=")
            name = GpuName("", device.uuid, device.pci, device.name)
            evidence = f"the DRA driver has tainted {name} with {what}:{taint.effect}"
            if taint.effect not in ("NoSchedule", "NoExecute"):
                if kind == "xid":
                    yield Finding(
                        Code.XID_SEEN,
                        evidence,
                        "Nothing to do: the GPU can still be scheduled.",
                        uuid,
                    )
            elif kind != "gpu-lost":
                yield Finding(Code.XID, evidence, _REMEDY, uuid)
            elif gpus > 1 and all(any(t.key == taint.key for t in it.taints) for it in devices):
                evidence = f"the DRA driver has lost a GPU, and tainted them all with {what}"
                yield Finding(Code.GPU_LOST, evidence, _REMEDY)
            else:
                yield Finding(Code.GPU_LOST, evidence, _REMEDY, uuid)
