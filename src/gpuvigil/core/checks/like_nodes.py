"""Finds what is usual among like nodes: those with the same number and model of GPUs."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec import Struct

from gpuvigil.core.checks.base import Usual
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.model.check_report import CheckReport, Traits

LEAST_NODES = 3
# A fleet can have two builds with the same GPUs, so a simple majority is not enough.
_MOST_OTHERS = 0.75
_UPGRADE_LASTS = 3600.0
_UPGRADED = [
    name for name, it in CHECKS.items() if it.comparison and it.comparison.waits_for_upgrades
]


class Norm(Struct, frozen=True):
    usual: Usual
    can_judge: bool
    """There are enough like nodes, and no upgrade explains their differences."""
    shared: Usual = {}
    """The usual values that are still usual without one of the nodes that have them."""


Norms = Mapping[str, Norm]
"""By check."""


class _Group:
    """The traits of like nodes, counted as they come and go."""

    def __init__(self) -> None:
        self.nodes = Counter[str]()
        self.values = defaultdict[str, Counter[tuple[str, int | str]]](Counter)
        self.norms: Norms = {}
        self.norms_are_for: bool | None = None
        """Whether an upgrade was running when `norms` was computed. None if it is out of date."""

    def add(self, traits: Mapping[str, Traits], sign: int) -> None:
        self.norms_are_for = None
        for check, of_check in traits.items():
            self.nodes[check] += sign
            for label, trait in of_check.items():
                self.values[check][label, trait.value] += sign

    def compute(self, is_upgrading: bool) -> None:
        norms = {}
        for check, nodes in self.nodes.items():
            values = self.values[check] = +self.values[check]
            least = max(2, _MOST_OTHERS * (nodes - 1))
            usual = {label: value for (label, value), count in values.items() if count >= least}
            shared = {label: it for label, it in usual.items() if values[label, it] - 1 >= least}
            waits = is_upgrading and check in _UPGRADED
            norms[check] = Norm(usual, nodes >= LEAST_NODES and not waits, shared)
        self.norms_are_for = is_upgrading
        if norms != self.norms:
            self.norms = norms


class LikeNodes:
    def __init__(self) -> None:
        self._groups = defaultdict[str, _Group](_Group)
        self._reports: dict[str, CheckReport] = {}
        self._upgrade_ends = float("-inf")

    def note(self, name: str, report: CheckReport | None, now: float) -> None:
        """Note a node's traits. With None, the node has left."""
        old = self._reports.get(name)
        if old is report or (old and report and _is_same(old, report)):
            return
        if old and report and not report.traits:
            return  # It has rebooted, and an upgrade shows only when its traits are back.
        if old:
            self._groups[old.kind].add(self._reports.pop(name).traits, -1)
        if report and report.traits:
            self._reports[name] = report
            self._groups[report.kind].add(report.traits, 1)
        if old and report and any(_has_changed(old, report, check) for check in _UPGRADED):
            self.note_upgrade(now)

    def note_upgrade(self, now: float) -> None:
        self._upgrade_ends = now + _UPGRADE_LASTS

    def norms(self, kind: str, now: float) -> Norms:
        """Return the same object for as long as the norms are the same."""
        group, is_upgrading = self._groups[kind], now < self._upgrade_ends
        if group.norms_are_for is not is_upgrading:
            group.compute(is_upgrading)
        return group.norms


def _is_same(old: CheckReport, new: CheckReport) -> bool:
    return old.kind == new.kind and (old.traits is new.traits or old.traits == new.traits)


def _has_changed(old: CheckReport, new: CheckReport, check: str) -> bool:
    before, after = old.traits.get(check, {}), new.traits.get(check, {})
    return any(before[label] != after[label] for label in before.keys() & after.keys())
