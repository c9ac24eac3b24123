"""What Prometheus holds about the fleet, in a number of queries that does not grow with it."""

import asyncio
import json
import math
import re
import statistics
from collections.abc import Mapping, Set
from contextlib import suppress
from itertools import pairwise
from urllib.parse import urlsplit

from msgspec.structs import replace

from gpuvigil.clients.prometheus import Prometheus, PrometheusError, Series
from gpuvigil.core.findings import Code, Finding
from gpuvigil.core.scraped import Stored, Target, index_targets

# Nearly every counters file has one of these. Asking for all fields costs several times more.
_USUAL_FIELDS = '{__name__=~"DCGM_FI_DEV_(TOTAL_ENERGY_CONSUMPTION|FB_USED)"}'
_ANY_FIELD = '{__name__=~"DCGM_FI_.+|dcgm_.+"}'
_LOOK_BACK = 300
_MISSED_SCRAPES = 3
_MAX_AGE_RANGE = (5.0, 270.0)
_MAX_AGE_UNKNOWN = 120.0
_MOST_JOBS = 20


async def read_stored(
    prometheus: Prometheus, uuids: Set[str], max_age: float | None, settle: float
) -> Stored | Finding:
    """The finding is `no-access`: what cannot be asked is never `not-scraped`."""
    try:
        for fields in (_USUAL_FIELDS, _ANY_FIELD):
            stored = await _look(prometheus, fields, max_age)
            if uuids <= stored.recent & stored.alive:
                return replace(stored, asked=frozenset(uuids))
        await asyncio.sleep(settle)
        # Targets first: one that is scraped in between must not look as if it stored nothing.
        targets = index_targets(await _targets(prometheus))
        stored = await _look(prometheus, _ANY_FIELD, max_age)
        return replace(stored, targets=targets, asked=frozenset(uuids))
    except PrometheusError as error:
        return Finding(
            Code.NO_ACCESS,
            f"cannot query Prometheus at {prometheus.url}: {error}",
            "Give the address in front of /api/v1/query, with any path prefix, and what it needs "
            "of `--prometheus-ca-file`, `--prometheus-username`, `--prometheus-bearer-token-file` "
            "and `--prometheus-tenant`.",
        )


async def _look(prometheus: Prometheus, fields: str, max_age: float | None) -> Stored:
    async def uuids_in(expression: str) -> frozenset[str]:
        return frozenset(
            map(_uuid, await prometheus.query(f"count by (UUID, uuid) ({expression})"))
        )

    # Unlike other functions, last_over_time keeps the name, so that fields do not collide.
    lately = await prometheus.query(
        f"count by (UUID, uuid, job, instance) (last_over_time({fields}[{_LOOK_BACK}s]))"
    )
    origins = {_uuid(series): _origin(series.metric) for series in lately if _uuid(series)}
    max_age = max_age or await _max_age(prometheus, dict(origins.values()))
    recent = await uuids_in(f"last_over_time({fields}[{math.ceil(max_age)}s])")
    return Stored(max_age, recent, await uuids_in(fields), origins)


async def _max_age(prometheus: Prometheus, instance_by_job: Mapping[str, str]) -> float:
    """Three scrape intervals of the slowest job, measured on one target of each."""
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
    # The list of targets adds addresses and errors, but stores lack it, and it can be too large.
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
