"""Judges each node's checks with the policy and with what is usual among like nodes."""

from collections.abc import Iterable

from gpuvigil.core.checks.judgement import Judgement
from gpuvigil.core.checks.like_nodes import LikeNodes
from gpuvigil.core.checks.node_checks import CheckRules, NodeChecks
from gpuvigil.core.model.inventory import Node, State


class FleetChecks:
    def __init__(self, rules: CheckRules) -> None:
        self.rules = rules
        self._like_nodes = LikeNodes()

    def note_inventory(self, nodes: Iterable[Node], gone: Iterable[str], now: float) -> None:
        for name in gone:
            self._like_nodes.note(name, None, now)
        paused = (it.unavailable for it in nodes if it.unavailable)
        if any(it.state is State.PAUSED and "upgrade" in it.reason for it in paused):
            self._like_nodes.note_upgrade(now)

    def note(self, node: Node, checks: NodeChecks, now: float) -> None:
        self._like_nodes.note(node.name, checks.own, now)

    def judge(self, node: Node, checks: NodeChecks, now: float) -> Judgement:
        self.note(node, checks, now)
        return checks.judge(node, self.rules, self._like_nodes.norms(checks.own.kind, now), now)
