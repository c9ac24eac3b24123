"""Decides whether Prometheus has each exported GPU, and if not, why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Exporter, Node
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.text import clipped, counted, span


class Target(Struct, frozen=True):
    """Something that Prometheus scrapes, or has discovered and dropped."""

    job: str
    instance: str
    address: str = ""
    pod: str = ""
    up: bool | None = None
    """None before its first scrape."""
    error: str = ""
    dropped: bool = False


class PrometheusCoverage(Struct, frozen=True):
    """What Prometheus holds. The sets are of UUIDs."""

    max_age: float
    recent: frozenset[str]
    alive: frozenset[str]
    """The GPUs that an instant query returns, which includes Prometheus's look-back time."""
    origins: Mapping[str, tuple[str, str]] = {}
    """The job and instance of each GPU's latest series."""
    targets: Mapping[object, list[Target]] = {}
    asked: frozenset[str] = frozenset()
    """The GPUs that were exported at the time of the query. Only these can be missing."""


def exported_uuids(diagnoses: Iterable[Diagnosis]) -> set[str]:
    return {device.uuid for each in diagnoses for device in each.devices if device.exported}


def index_targets(targets: Iterable[Target]) -> dict[object, list[Target]]:
    """Index targets by each value that can match a node: job, instance, address and pod."""
    index = defaultdict[object, list[Target]](list)
    for target in targets:
        for key in {(target.job, target.instance), target.instance, target.address, target.pod}:
            index[key].append(target)
    return index


def join(diagnosis: Diagnosis, coverage: PrometheusCoverage) -> Diagnosis:
    if not coverage.asked.issuperset(it.uuid for it in diagnosis.devices if it.exported):
        return diagnosis
    devices = tuple(
        replace(device, scraped=device.exported and device.uuid in coverage.recent)
        for device in diagnosis.devices
    )
    diagnosis = replace(diagnosis, devices=devices, asked_prometheus=True)
    absent = [device.uuid for device in devices if device.exported and not device.scraped]
    if not absent:
        return diagnosis
    origins = [coverage.origins.get(device.uuid) for device in devices]
    targets = _targets_of(diagnosis.node, origins, coverage.targets)
    finding = _why(targets, coverage.alive.issuperset(absent), coverage.max_age)
    if finding.code is Code.UNDECIDED:
        diagnosis = replace(diagnosis, devices=tuple(replace(it, scraped=None) for it in devices))
    elif len(absent) < sum(bool(device.exported) for device in devices):
        finding = replace(
            finding,
            evidence=f"{finding.evidence} (only for {counted(len(absent), 'GPU')})",
            gpu=absent[0] if len(absent) == 1 else None,
        )
    return diagnosis.with_findings(finding)


def _targets_of(
    node: Node, origins: Iterable[object], index: Mapping[object, list[Target]]
) -> list[Target]:
    keys = [*origins]
    if isinstance(node.source, Exporter):
        url = urlsplit(node.source.url)
        keys += [url.netloc, f"{node.name}:{url.port}", node.source.pod]
    found = [target for key in keys if key for target in index.get(key, ())]
    # Some jobs rename `instance` to the node, but so do those of the kubelet and node-exporter.
    named = index.get(node.name, ())
    return found + [it for it in named if "dcgm" in it.job.lower() or "gpu" in it.job.lower()]


def _why(targets: list[Target], alive: bool, max_age: float) -> Finding:
    active = [target for target in targets if not target.dropped]
    if active and all(target.up is False for target in active):
        error = max(target.error for target in active)
        return Finding(
            Code.NOT_SCRAPED,
            f"target down: job {active[0].job} fails to scrape it"
            + (f": {clipped(error, 160)}" if error else ""),
            "The exporter works, so do not restart it. Check the scrape job's port, scheme, "
            "credentials and timeout, and any network policy between Prometheus and the exporter.",
        )
    if alive:
        return Finding(
            Code.NOT_SCRAPED,
            f"stale: the newest sample is over {span(max_age)} old, although queries still return "
            "it",
            "Check for a delay in remote write, for wrong clocks, and for old timestamps with "
            "`honor_timestamps`. If this delay is normal, raise `--prometheus-max-age`.",
        )
    if up := next((target for target in active if target.up), None):
        return Finding(
            Code.NOT_SCRAPED,
            f"dropped by relabelling: job {up.job} scrapes it, but stores no series with the "
            "GPU's UUID",
            "Change the scrape job's `metric_relabel_configs` and any `write_relabel_configs` so "
            "that they keep the DCGM series and their UUID label.",
        )
    if active:
        return Finding(
            Code.UNDECIDED, "Prometheus has not scraped it yet", "Run the audit again in a minute."
        )
    # In Kubernetes each job discovers nearly every pod and drops most, so ignore dropped pods.
    if dropped := next((target for target in targets if not target.pod), None):
        return Finding(
            Code.NOT_SCRAPED,
            f"dropped by relabelling: job {dropped.job} discovers it, but drops the target",
            "Change the scrape job's `relabel_configs` so that they keep this target.",
        )
    return Finding(
        Code.NOT_SCRAPED,
        "not a target: no job of this Prometheus scrapes it",
        "Add the exporter to a scrape job. With the Prometheus Operator, check that its "
        "ServiceMonitor exists and has the labels that `serviceMonitorSelector` asks for.",
    )
