"""Parses the policy file. `docs/policy.schema.json` is generated from these types."""

import re
from datetime import UTC
from typing import Annotated, Any, TypeVar
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from gpuvigil.core.checks.registry import CHECKS, unknown_check
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.agent_report import Xid
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.labels import packed
from gpuvigil.core.model.policy import Limit, Pool, RemediationPolicy
from gpuvigil.core.text import clipped
from gpuvigil.formats.plain_yaml import Lines, read_plain_yaml
from gpuvigil.formats.slurm.host_list import expanded
from gpuvigil.formats.text import UnreadableError
from gpuvigil.formats.time_window import read_window

VERSION = 1
_MOST_KIB = 128
_DEFAULT = RemediationPolicy()
_LIMIT = r"^([0-9]{1,6}|[0-9]{1,3}(\.[0-9]{1,6})? ?%)$"
_HOSTS = re.compile(r"[\w.:-]+")
_PROBLEM = re.compile(r"(.*?)(?: - at `\$\.?(.*)`)?", re.DOTALL)
_PLAIN_WORDS = {
    "Object contains unknown field": "there is no key",
    "Object missing required field": "it needs the key",
    "Expected": "expected",
    "`object | null`": "keys with values",
    "`object`": "keys with values",
    "`array`": "a list",
    "`int | str | null`": "a number or a share",
    "`int`": "a whole number",
    "`str` of length >= 1": "a value",
    "`str`": "text",
}

_Kind = TypeVar("_Kind")
Budget = (
    Annotated[int, Meta(ge=1)] | Annotated[str, Meta(extra_json_schema={"pattern": _LIMIT})] | None
)


def limit_of(budget: Budget, key: str = "quarantine") -> Limit | None:
    """Raises ValueError."""
    if budget is None:
        return None
    text = str(budget)
    amount = float(text.removesuffix("%")) if re.fullmatch(_LIMIT, text) else 0
    if not amount or (text.endswith("%") and amount > 100):
        raise ValueError(
            f"`{key}` is {clipped(text, 20)!r}: give a number of nodes from 1, or a share "
            "up to 100%"
        )
    return Limit(amount, text.endswith("%"))


class _Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Xids(_Section, frozen=True):
    """Changes NVIDIA's catalogue. A driver that asks for a reset still makes an XID fatal."""

    harmless: tuple[Xid, ...] = ()
    fatal: tuple[Xid, ...] = ()

    def __post_init__(self) -> None:
        if both := set(self.harmless) & set(self.fatal):
            raise ValueError(f"XID {min(both)} is in both `fatal` and `harmless`")


class Budgets(_Section, frozen=True):
    """Each is a number of nodes, or a share of the GPU nodes such as 10%."""

    quarantine: Budget = None
    remediate: Budget = None

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            if (limit := limit_of(getattr(self, key), key)) and not limit.is_percent:
                force_setattr(self, key, int(limit.amount))


class RemediationEntry(_Section, frozen=True):
    """The limits of --remediate. With no `windows`, a remediation may begin at any time."""

    per_day: Annotated[int, Meta(ge=1)] = _DEFAULT.per_day
    per_node_per_week: Annotated[int, Meta(ge=1)] = _DEFAULT.per_node_per_week
    running_jobs: Annotated[str, Meta(extra_json_schema={"enum": ["evict", "finish"]})] = "evict"
    windows: Annotated[tuple[str, ...], Meta(max_length=64)] = ()
    time_zone: str = "UTC"

    def __post_init__(self) -> None:
        if self.running_jobs not in ("evict", "finish"):
            raise ValueError(
                f"`running_jobs` is {clipped(self.running_jobs, 20)!r}: give evict or finish"
            )
        self.policy(None)

    def policy(self, at_a_time: Limit | None) -> RemediationPolicy:
        try:
            zone = UTC if self.time_zone == "UTC" else ZoneInfo(self.time_zone)
        except (LookupError, ValueError, OSError):
            raise ValueError(
                f"`time_zone` is {clipped(self.time_zone, 40)!r}: give one such as Europe/Berlin"
            ) from None
        counts, windows = (self.per_day, self.per_node_per_week), map(read_window, self.windows)
        return RemediationPolicy(
            at_a_time, *counts, self.running_jobs == "evict", (*windows,), zone
        )


class Match(_Section, frozen=True):
    """A node must match all that is given. `nodes` is a host list such as gpu[01-16]."""

    labels: dict[str, str] = {}
    partition: Annotated[str, Meta(min_length=1)] = ""
    nodes: Annotated[str, Meta(min_length=1)] = ""

    def __post_init__(self) -> None:
        if not (self.labels or self.partition or self.nodes):
            raise ValueError("give `labels`, `partition` or `nodes`")
        _node_names(self.nodes)


class PoolEntry(_Section, frozen=True):
    """A group of nodes. Its budgets count within those of the fleet."""

    name: Annotated[str, Meta(min_length=1, max_length=63)]
    match: Match
    budgets: Budgets = Budgets()

    @property
    def pool(self) -> Pool:
        match = self.match
        limits = map(limit_of, (self.budgets.quarantine, self.budgets.remediate))
        labels = tuple(sorted(packed(match.labels)))
        return Pool(self.name, labels, match.partition, _node_names(match.nodes), *limits)


class CheckEntry(_Section, frozen=True):
    """A `failed` check is quarantined. A bare `off`, which YAML reads as false, works too."""

    severity: Annotated[str | bool, Meta(extra_json_schema={"enum": [*Severity, False]})]

    def __post_init__(self) -> None:
        told = str(self.severity)
        word = "off" if told.lower() in ("false", "no") else told.lower()
        if word not in tuple(Severity):
            raise ValueError(
                f"`severity` is {clipped(told, 20)!r}: give off, note, degraded or failed"
            )
        force_setattr(self, "severity", word)


_CheckNames = Meta(extra_json_schema={"propertyNames": {"enum": [*CHECKS]}})


class PolicyFile(_Section, frozen=True):
    """The policy of gpuvigil. A node belongs to the first pool that matches it."""

    version: Annotated[int, Meta(ge=1, le=VERSION)]
    xids: Xids = Xids()
    checks: Annotated[dict[str, CheckEntry], _CheckNames] = {}
    budgets: Budgets = Budgets()
    remediation: RemediationEntry = RemediationEntry()
    pools: Annotated[tuple[PoolEntry, ...], Meta(max_length=256)] = ()


def read_policy(text: str) -> PolicyFile:
    """Parse a policy. Raises UnreadableError, which names the key and the line."""
    document, lines = read_plain_yaml(text, _MOST_KIB, keep_empty_in="match")
    keys = document if isinstance(document, dict) else {}
    # A newer file is likely to have new keys, so its version is the cause to name.
    if isinstance(version := keys.get("version"), str) and version != str(VERSION):
        problem = f"it is {version}, and this release reads version {VERSION}"
        raise _error_at(lines, "version", problem)
    # msgspec's errors do not name the key of a dict.
    for name, entry in checks.items() if isinstance(checks := keys.get("checks"), dict) else ():
        if name not in CHECKS:
            raise _error_at(lines, f"checks.{name}", unknown_check(name))
        if not isinstance(entry, dict):
            raise _error_at(lines, f"checks.{name}", "give its severity, as in {severity: failed}")
        _converted(entry, CheckEntry, lines, f"checks.{name}")
    policy = _converted(document, PolicyFile, lines)
    pools = [entry.pool for entry in policy.pools]
    for number, pool in enumerate(pools):
        for earlier in pools[:number]:
            if earlier.name == pool.name:
                raise _error_at(lines, f"pools[{number}].name", f"two pools are named {pool.name}")
            if _covers(earlier, pool):
                problem = f"no node can reach this pool: {earlier.name} matches all of them first"
                raise _error_at(lines, f"pools[{number}].match", problem)
    return policy


def _converted(value: object, kind: type[_Kind], lines: Lines, where: str = "") -> _Kind:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, path = _PROBLEM.fullmatch(str(error)).groups("")  # type: ignore[union-attr]
        for words, plain in _PLAIN_WORDS.items():
            problem = problem.replace(words, plain)
        raise _error_at(lines, f"{where}.{path}".strip("."), problem) from None


def _error_at(lines: Lines, path: str, problem: str) -> UnreadableError:
    keys = (f"{path}.{key}".removeprefix(".") for key in re.findall(r"`(.*?)`", problem))
    line = next((lines[it] for it in (*keys, path, path.removesuffix("[...]")) if it in lines), 1)
    where = f"line {line}, `{path}`" if path else f"line {line}"
    return UnreadableError(clipped(f"{where}: {problem}", 250))


def policy_schema() -> dict[str, Any]:
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return draft | msgspec.json.schema(PolicyFile)


def _node_names(text: str) -> frozenset[str]:
    """Raises ValueError."""
    try:
        names = expanded(re.sub(r"\s*,\s*|\s+", ",", text.strip())) if text else []
    except InputError as error:
        raise ValueError(f"`nodes`: {error}") from None
    # A target's name can have a port, which a host list cannot.
    names = [name for it in names for name in it.split(",")]
    if not all(map(_HOSTS.fullmatch, names)):
        raise ValueError(f"`nodes` is {clipped(text, 60)!r}: give a host list such as gpu[01-16]")
    return frozenset(names)


def _covers(earlier: Pool, later: Pool) -> bool:
    return (
        set(earlier.labels) <= set(later.labels)
        and earlier.partition in ("", later.partition)
        and (not earlier.nodes or frozenset() < later.nodes <= earlier.nodes)
    )
