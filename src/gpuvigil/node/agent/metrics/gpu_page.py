"""Renders the GPU metrics with dcgm-exporter's names, labels and label order."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from gpuvigil.core.model.scrape import GPU_UTIL
from gpuvigil.core.monitoring.value_ranges import FB_USED
from gpuvigil.formats.metrics import exposition
from gpuvigil.formats.metrics.counters import Counter
from gpuvigil.formats.metrics.devices import Devices
from gpuvigil.node.agent.workloads.mapper import Attributes, Naming, WorkloadMapper, sharing_pod
from gpuvigil.node.nvml.messages import Instance, Reading, Shares, Values

_SHARED_OUT = (GPU_UTIL, FB_USED)

Derived = Mapping[str, Sequence[tuple[Attributes, int]]]
"""The rows of the computed fields, by field."""


class PageStyle(Struct, frozen=True):
    counters: tuple[Counter, ...]
    per_instance: frozenset[str]
    """The fields that each MIG instance has itself. For others it repeats its GPU's value."""
    host: tuple[str, str] | None = None
    devices: Devices = Devices()
    naming: Naming = Naming()
    dashed_models: bool = False


class Served(Struct, frozen=True):
    reading: Reading
    derived: Mapping[int | None, Derived]
    """By the id of an instance, and None for the whole GPU."""
    has_values: bool = True
    """If not, the reading is old and gives only the labels."""


class _Entity(Struct, frozen=True):
    """A GPU or a MIG instance."""

    identity: str
    workloads: Sequence[tuple[Attributes, str]]
    """The attributes and all labels of each copy of its rows."""
    values: Values
    shares: Shares
    derived: Derived


def gpu_page(style: PageStyle, gpus: Sequence[Served], workloads: WorkloadMapper) -> str:
    entities = [entity for gpu in gpus for entity in _entities(style, gpu, workloads)]
    return "".join(
        exposition.family(
            counter.name,
            counter.type,
            counter.help or counter.name,
            (row for entity in entities for row in _rows(entity, counter.field, style.naming)),
        )
        for counter in style.counters
        if counter.type != "label"
    )


def _rows(entity: _Entity, field: str, naming: Naming) -> Iterator[tuple[str, float]]:
    value = entity.values.get(field)
    if isinstance(value, int | float):
        if naming.every_sharer and field in _SHARED_OUT:
            yield from _shared_rows(entity, field, value, naming).items()
        else:
            yield from ((labels, value) for _, labels in entity.workloads)
    for attributes, _ in entity.workloads:
        for extra, count in entity.derived.get(field, ()):
            yield _with(entity.identity, attributes | extra), count


def _shared_rows(entity: _Entity, field: str, whole: float, naming: Naming) -> dict[str, float]:
    """Return rows as dcgm-exporter does: the whole GPU with no pod label, then each pod's share."""
    rows, shares = {}, entity.shares.get(field)
    for attributes, labels in entity.workloads:
        if not (pod := sharing_pod(attributes, naming)):
            rows[labels] = whole
            continue
        job = {name: it for name, it in attributes.items() if name == "hpc_job"}
        rows[_with(entity.identity, job)] = whole
        if shares is not None:
            rows[labels] = shares.get(pod, 0)
    return rows


def _entities(style: PageStyle, served: Served, workloads: WorkloadMapper) -> Iterator[_Entity]:
    devices, gpu = style.devices, served.reading
    whole = [None] if devices.shows_gpu(gpu.index, bool(gpu.instances)) else []
    inherited = {name: it for name, it in gpu.values.items() if name not in style.per_instance}
    for instance in (*whole, *(gpu.instances if devices.flexible or devices.instances else ())):
        values = inherited | instance.values if instance else gpu.values
        identity = exposition.labels(_identity(style, gpu, instance, values))
        yield _Entity(
            identity,
            [(it, _with(identity, it)) for it in workloads.of(gpu, instance, style.naming)],
            values if served.has_values else {},
            (instance or gpu).shares,
            served.derived.get(instance.id if instance else None, {}),
        )


def _identity(
    style: PageStyle, gpu: Reading, instance: Instance | None, values: Values
) -> Iterator[tuple[str, object]]:
    assert gpu.identity
    model = gpu.identity.model
    yield "gpu", gpu.index
    yield "uuid" if style.naming.old_names else "UUID", gpu.identity.uuid
    yield "pci_bus_id", gpu.identity.bus_id
    yield "device", f"nvidia{gpu.index}"
    yield "modelName", "-".join(model.split()) if style.dashed_models else model
    if instance:
        yield "GPU_I_PROFILE", instance.profile
        yield "GPU_I_ID", instance.id
    if style.host:
        yield style.host
    for counter in sorted(style.counters, key=lambda it: it.name):
        if counter.type == "label" and (value := values.get(counter.field)) is not None:
            yield counter.name, value if isinstance(value, str) else exposition.number(value)


def _with(identity: str, attributes: Attributes) -> str:
    return f"{identity},{exposition.labels(sorted(attributes.items()))}" if attributes else identity
