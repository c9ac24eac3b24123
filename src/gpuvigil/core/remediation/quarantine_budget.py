"""How many nodes may be in quarantine: in the whole fleet, and in each pool."""

from collections import defaultdict
from collections.abc import Collection, Set

from msgspec import Struct

from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.policy import Policy, Pool
from gpuvigil.core.model.restart_targets import Refusal, SkipReason
from gpuvigil.core.text import counted


class Share(Struct, frozen=True):
    """The budget of one pool, or of the fleet if `pool` is None."""

    pool: str | None
    most: int
    members: frozenset[str] = frozenset()

    def used(self, held: Set[str]) -> int:
        return len(held if self.pool is None else held & self.members)


class QuarantineBudget(Struct, frozen=True):
    shares: tuple[Share, ...] = ()

    def refusal(self, name: str, held: Set[str]) -> Refusal | None:
        """Return why the node cannot join the nodes that are held, if it cannot."""
        # A full pool is named before a full fleet, which comes first in `shares`.
        for share in () if name in held else reversed(self.shares):
            if (share.pool is None or name in share.members) and share.used(held) >= share.most:
                where = f" of the pool {share.pool}" if share.pool else ""
                detail = f"only {counted(share.most, 'node')}{where} may be in quarantine at a time"
                return Refusal(SkipReason.QUARANTINE_BUDGET, detail)
        return None


def quarantine_budget(policy: Policy, nodes: Collection[Node]) -> QuarantineBudget:
    """`nodes` are the GPU nodes that are not excluded."""
    members = defaultdict[Pool | None, set[str]](set)
    for node in nodes if policy.pools else ():
        members[policy.pool_of(node)].add(node.name)
    pools = (
        Share(pool.name, pool.quarantine.of(len(members[pool])), frozenset(members[pool]))
        for pool in policy.pools
        if pool.quarantine
    )
    return QuarantineBudget((Share(None, policy.quarantine.of(len(nodes))), *pools))
