"""Chooses the nodes that the live page shows."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from gpuvigil.core.model.findings import Kind
from gpuvigil.core.model.inventory import State
from gpuvigil.core.monitoring.report import NodeReport

DEGRADED = "degraded"
STATES = (*(it.value for it in State), DEGRADED)


class NodeFilter(Struct, frozen=True):
    """Its fields are the page's query. An empty one matches all nodes."""

    q: str = ""
    state: str = ""
    pool: str = ""
    finding: str = ""
    page: Annotated[int, Meta(ge=1)] = 1

    def __bool__(self) -> bool:
        return bool(self.q or self.state or self.pool or self.finding)

    def admits(self, node: NodeReport, pool: str) -> bool:
        states = ("", node.state, DEGRADED if node.checks.degraded else "")
        if self.state not in states or self.pool not in ("", pool):
            return False
        if self.finding and self.finding not in codes_of(node, with_notes=True):
            return False
        text = " ".join(_texts(node)).casefold() if self.q else ""
        return all(word in text for word in self.q.casefold().split())


def codes_of(node: NodeReport, with_notes: bool = False) -> list[str]:
    """Return the codes of its findings, and the names of its checks."""
    codes = (it.code.value for it in node.findings if with_notes or it.kind is not Kind.NOTE)
    checks = node.checks.found if with_notes else node.checks.degraded
    return list(dict.fromkeys((*codes, *(it.check for it in checks))))


def _texts(node: NodeReport) -> Iterator[str]:
    yield from (node.name, node.reason or "")
    yield from (f"{it.uuid} {it.model or ''}" for it in node.devices)
    yield from (f"{it.code} {it.evidence}" for it in node.findings)
    yield from (f"{it.check} {it.described}" for it in node.checks.found)
