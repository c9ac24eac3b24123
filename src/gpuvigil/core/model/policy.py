"""The policy in force: fatal XIDs, the checks' severities, and the budgets."""

import math
from collections.abc import Mapping
from datetime import UTC, tzinfo

from msgspec import Struct

from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.check_report import Severity
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.labels import Labels
from gpuvigil.core.model.time_window import TimeWindow


class Limit(Struct, frozen=True):
    """A number of nodes, or a share of them."""

    amount: float
    is_percent: bool

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.is_percent else f"{self.amount:.0f}"

    def of(self, nodes: int) -> int:
        """Return how many of these nodes it allows. That is at least one."""
        return max(1, math.floor(nodes * self.amount / 100 if self.is_percent else self.amount))


DEFAULT_QUARANTINE = Limit(10, is_percent=True)


class Pool(Struct, frozen=True):
    """A group of nodes. A node must match all of `labels`, `partition` and `nodes` that are set."""

    name: str
    labels: Labels = ()
    partition: str = ""
    nodes: frozenset[str] = frozenset()
    quarantine: Limit | None = None
    remediate: Limit | None = None

    def has(self, node: Node) -> bool:
        return (
            (not self.nodes or node.name in self.nodes)
            and (not self.partition or self.partition in node.partitions)
            and all(label in node.labels for label in self.labels)
        )


class RemediationPolicy(Struct, frozen=True):
    at_a_time: Limit | None = None
    """For the whole fleet. Without it, each pool and all other nodes have one."""
    per_day: int = 10
    per_node_per_week: int = 2
    evicts_jobs: bool = True
    windows: tuple[TimeWindow, ...] = ()
    time_zone: tzinfo = UTC


class Policy(Struct, frozen=True):
    xids: XidPolicy
    quarantine: Limit = DEFAULT_QUARANTINE
    pools: tuple[Pool, ...] = ()
    checks: Mapping[str, Severity] = {}
    """The severities that differ from the default."""
    remediation: RemediationPolicy = RemediationPolicy()

    def pool_of(self, node: Node) -> Pool | None:
        return next((pool for pool in self.pools if pool.has(node)), None)
