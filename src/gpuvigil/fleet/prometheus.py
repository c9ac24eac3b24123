"""Asks Prometheus which GPUs it has. The number of queries does not grow with the fleet."""

import asyncio
import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from itertools import pairwise
from urllib.parse import urlsplit

from msgspec.structs import replace

from gpuvigil.clients.prometheus import Prometheus, PrometheusError, Series
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.scrape import ENERGY
from gpuvigil.core.monitoring.prometheus_coverage import PrometheusCoverage, Target, index_targets
from gpuvigil.core.monitoring.value_ranges import FB_USED
from gpuvigil.formats.metrics.fields import usual_names

# Nearly every counters file has one of these. Asking for all fields costs several times more.
_USUAL_FIELDS = (ENERGY, FB_USED)
# Google's managed service takes only exact names. This many keep a URL under 4 kB.
_NAMES_PER_QUERY = 40
_LOOK_BACK = 300
_MISSED_SCRAPES = 3
_MAX_AGE_RANGE = (5.0, 270.0)
_MAX_AGE_UNKNOWN = 120.0
_MOST_JOBS = 20


async def read_coverage(
    prometheus: Prometheus, uuids: Set[str], max_age: float | None, settle_time: float
) -> PrometheusCoverage | Finding:
    """Query Prometheus. If that fails, return a `no-access` finding, and never `not-scraped`."""
    try:
        coverage = await _query_coverage(prometheus, _USUAL_FIELDS, max_age)
        if not uuids <= coverage.recent & coverage.alive:
            coverage = await _query_coverage(prometheus, await _all_fields(prometheus), max_age)
        if uuids <= coverage.recent & coverage.alive:
            return replace(coverage, asked=frozenset(uuids))
        await asyncio.sleep(settle_time)
        # Targets first: one that is scraped in between must not look as if it stored nothing.
        targets = index_targets(await _targets(prometheus))
        coverage = await _query_coverage(prometheus, await _all_fields(prometheus), max_age)
        return replace(coverage, targets=targets, asked=frozenset(uuids))
    except PrometheusError as error:
        return Finding(
            Code.NO_ACCESS,
            f"cannot query Prometheus at {prometheus.url}: {error}",
            "Check `--prometheus`: it is the part of the URL before /api/v1/query. If the server "
            "needs them, also give `--prometheus-ca-file`, `--prometheus-username`, "
            "`--prometheus-bearer-token-file` or `--prometheus-tenant`.",
        )


async def _all_fields(prometheus: Prometheus) -> list[str]:
    try:
        return [
            it for it in await prometheus.metric_names() if it.startswith(("DCGM_FI_", "dcgm_"))
        ]
    except PrometheusError:
        return usual_names()


async def _query_coverage(
    prometheus: Prometheus, fields: Sequence[str], max_age: float | None
) -> PrometheusCoverage:
    names = [it for it in fields if re.fullmatch(r"\w+", it, re.ASCII)]

    async def ask(labels: str, seconds: float | None) -> list[Series]:
        """Query the last `seconds`. With None, use the server's own look-back time."""
        terms = [f"last_over_time({it}[{math.ceil(seconds)}s])" if seconds else it for it in names]
        found = []
        for start in range(0, len(terms), _NAMES_PER_QUERY):
            any_term = " or ".join(terms[start : start + _NAMES_PER_QUERY])
            found += await prometheus.query(f"count by (UUID, uuid{labels}) ({any_term})")
        return found

    lately = await ask(", job, instance", _LOOK_BACK)
    origins = {_uuid(series): _origin(series.metric) for series in lately if _uuid(series)}
    max_age = max_age or await _max_age(prometheus, dict(origins.values()))
    recent, alive = await ask("", max_age), await ask("", None)
    return PrometheusCoverage(
        max_age, frozenset(map(_uuid, recent)), frozenset(map(_uuid, alive)), origins
    )


async def _max_age(prometheus: Prometheus, instance_by_job: Mapping[str, str]) -> float:
    """Return three scrape intervals of the slowest job, measured on one target of each job."""
    chosen = set(sorted(instance_by_job.items())[:_MOST_JOBS])
    if not chosen:
        return _MAX_AGE_UNKNOWN
    instances = json.dumps("|".join(re.escape(instance) for _, instance in sorted(chosen)))
    intervals = [
        statistics.median(later[0] - earlier[0] for earlier, later in pairwise(series.values))
        for series in await prometheus.query(f"up{{instance=~{instances}}}[{2 * _LOOK_BACK}s]")
        if _origin(series.metric) in chosen and len(series.values) > 1
    ]
    if not intervals:
        return _MAX_AGE_UNKNOWN
    shortest, longest = _MAX_AGE_RANGE
    return min(max(_MISSED_SCRAPES * max(intervals), shortest), longest)


async def _targets(prometheus: Prometheus) -> list[Target]:
    targets = {
        _origin(series.metric): Target(
            *_origin(series.metric),
            pod=series.metric.get("pod", ""),
            up=series.value is not None and series.value[1] == "1",
        )
        for series in await prometheus.query("max by (job, instance, pod) (up)")
    }
    # The target list adds addresses and errors. Some servers lack it, and it can be too large.
    with suppress(PrometheusError):
        for active in await prometheus.targets("active"):
            targets[_origin(active.labels)] = Target(
                *_origin(active.labels),
                address=urlsplit(active.scrape_url).netloc,
                pod=active.labels.get("pod", ""),
                up={"up": True, "down": False}.get(active.health),
                error=active.last_error,
            )
    dropped = []
    with suppress(PrometheusError):
        for target in await prometheus.targets("dropped"):
            found = target.discovered_labels
            address, pod = found.get("__address__", ""), found.get("__meta_kubernetes_pod_name", "")
            dropped.append(Target(found.get("job", ""), address, address, pod, dropped=True))
    return [*targets.values(), *dropped]


def _uuid(series: Series) -> str:
    return series.metric.get("UUID") or series.metric.get("uuid", "")


def _origin(labels: Mapping[str, str]) -> tuple[str, str]:
    return labels.get("job", ""), labels.get("instance", "")
