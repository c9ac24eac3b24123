"""Gives each GPU the pod and job labels that dcgm-exporter would put on its rows."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from gpuvigil.formats.pod_resources import Allocation
from gpuvigil.node.nvml.messages import Instance, Reading

_DRA_DRIVER = "gpu.nvidia.com"
_SHARE = re.compile(r"(.*?)(?:(?:::|/vgpu)(\d+))?")

Attributes = dict[str, str]


class Naming(Struct, frozen=True):
    resources: Collection[str] = ()
    """Resource names of GPUs, besides nvidia.com/gpu and the MIG ones."""
    every_sharer: bool = False
    dra: bool = False
    old_names: bool = False

    @property
    def keys(self) -> tuple[str, str, str]:
        if self.old_names:
            return "pod_name", "pod_namespace", "container_name"
        return "pod", "namespace", "container"


class WorkloadMapper(Struct, frozen=True):
    allocations: Sequence[Allocation] = ()
    jobs: Mapping[str, Sequence[str]] = {}
    """Jobs by file name: a GPU's index, or "index.instance" under MIG."""

    def of(self, gpu: Reading, instance: Instance | None, naming: Naming) -> list[Attributes]:
        """Return the labels for each copy of the rows. There is at least one copy."""
        pods = list(self._pods(gpu, instance, naming))
        if not naming.every_sharer:
            pods = [it for it in pods if "dra_claim_name" in it] or pods[-1:]
        jobs = self.jobs.get(f"{gpu.index}.{instance.id}" if instance else str(gpu.index), ())
        copies = [pod | {"hpc_job": job} for pod in pods or [{}] for job in jobs] or pods or [{}]
        return list({tuple(it.items()): it for it in copies}.values())

    def _pods(
        self, gpu: Reading, instance: Instance | None, naming: Naming
    ) -> Iterator[Attributes]:
        assert gpu.identity
        if instance:
            names = {*instance.uuids, f"nvidia{gpu.index}/gi{instance.id}"}
        else:
            names = {gpu.identity.uuid, f"nvidia{gpu.index}"}
        for it in self.allocations:
            holder = dict(zip(naming.keys, (it.pod, it.namespace, it.container), strict=True))
            if claim := it.claim:
                # The DRA driver names a GPU after its minor, which need not be its index.
                is_it = not instance and it.device == f"gpu-{gpu.identity.minor}"
                if naming.dra and claim.driver == _DRA_DRIVER and is_it:
                    yield holder | {
                        "dra_claim_name": claim.name,
                        "dra_claim_namespace": claim.namespace,
                        "dra_driver_name": claim.driver,
                        "dra_pool_name": claim.pool,
                        "dra_device_name": it.device,
                    }
            elif (
                _is_gpu(it.resource, naming)
                and (parts := _SHARE.fullmatch(it.device))
                and parts[1] in names
            ):
                yield holder | ({"vgpu": parts[2]} if parts[2] and naming.every_sharer else {})


def sharing_pod(attributes: Attributes, naming: Naming) -> str | None:
    """Return "namespace/name" for a pod that got its GPU from the device plugin."""
    pod, namespace, _ = map(attributes.get, naming.keys)
    return f"{namespace}/{pod}" if pod and "dra_claim_name" not in attributes else None


def _is_gpu(resource: str, naming: Naming) -> bool:
    return resource in ("nvidia.com/gpu", *naming.resources) or resource.startswith(
        "nvidia.com/mig-"
    )
