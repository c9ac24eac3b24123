"""The real audit loop and page reader, on a virtual clock."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime

from gpuvigil.config.fleet import Config, ScrapeConfig
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.model.inventory import Exporter, Inventory, Node
from gpuvigil.core.model.scrape import Failure
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import AuditRequirements, Report
from gpuvigil.fleet.audit import Audit
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.page import render_page
from tests.support.clock import on_virtual_clock

INTERVAL = 30
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


@dataclass
class Slow:
    seconds: float
    answer: bytes | Failure


@dataclass
class Outcome:
    report: Report
    took: float
    scrapes: Counter

    @property
    def node(self):
        (node,) = self.report.nodes
        return node

    @property
    def problems(self):
        return [(it.code, it.gpu) for it in self.node.findings if it.kind is not Kind.NOTE]

    @property
    def notes(self):
        return [it.code for it in self.node.findings if it.kind is Kind.NOTE]


class ScriptedPlatform:
    def __init__(self, nodes, scripts, diagnostics):
        self.nodes, self.scripts, self.diagnostics = nodes, scripts, diagnostics
        self.scrapes = Counter()

    async def inventory(self):
        return Inventory("test", "the test", self.nodes)

    async def scrape(self, node):
        self.scrapes[node.name] += 1
        answer = self.scripts[node.name](asyncio.get_running_loop().time())
        if isinstance(answer, Slow):
            await asyncio.sleep(answer.seconds)
            answer = answer.answer
        return answer if isinstance(answer, Failure) else read_page(answer)

    async def collect_diagnostics(self, _node):
        return self.diagnostics


def exporter(gpus, every=INTERVAL):
    """The page at each moment, for an exporter that collects this often."""
    return lambda now: render_page(gpus, int(now / every))


def until(moment, before, after):
    return lambda now: before(now) if now < moment else after(now)


def run(
    scripts,
    expected=8,
    detection=None,
    requirements=None,
    stop_at=None,
    nodes=(),
    diagnostics=None,
    **options,
):
    """`scripts` maps each node's name to a function from the time to its answer."""
    scripts = scripts if isinstance(scripts, dict) else {"node-a": scripts}
    named = {node.name for node in nodes}
    plain = [
        Node(name, Exporter(name), expected, "the test") for name in scripts if name not in named
    ]
    platform = ScriptedPlatform((*plain, *nodes), scripts, diagnostics)

    async def main():
        config = Config(
            detection=detection or DetectionConfig(),
            requirements=requirements or AuditRequirements(),
            scrape=ScrapeConfig(**options),
        )
        audit = Audit(platform, config)
        try:
            await asyncio.wait_for(audit.run(), stop_at or 3600)
        except TimeoutError:
            assert stop_at, "the audit never ended"
        return audit.report(NOON)

    return Outcome(*on_virtual_clock(main()), platform.scrapes)
