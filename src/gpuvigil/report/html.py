"""Renders the HTML pages. Without `refresh`, a page is one file with no script."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from functools import cache
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import Struct
from msgspec.structs import asdict, replace

from gpuvigil import __version__
from gpuvigil.core.checks.registry import CHECKS
from gpuvigil.core.history.incident import GpuFacts
from gpuvigil.core.history.query import Answer
from gpuvigil.core.model.inventory import State
from gpuvigil.core.monitoring.report import NodeReport, Report
from gpuvigil.core.text import counted, span
from gpuvigil.formats.text import printable
from gpuvigil.report import summary
from gpuvigil.report.history import words
from gpuvigil.report.history.charts import charts_of
from gpuvigil.report.node_filter import DEGRADED, STATES, NodeFilter, codes_of
from gpuvigil.report.steps import steps
from gpuvigil.report.summary import GpuDisplayState
from gpuvigil.report.times import Stamps

# Each state has its own symbol, so that the page can be read without colour.
SIGNS = {
    GpuDisplayState.PROVEN: "\u2713",
    GpuDisplayState.UNPROVEN: "~",
    GpuDisplayState.FAULTY: "!",
    GpuDisplayState.DEGRADED: "\u25bc",
    GpuDisplayState.MISSING: "\u2715",
    GpuDisplayState.FROZEN: "=",
    GpuDisplayState.INCOMPLETE: "\u00bd",
    GpuDisplayState.UNSCRAPED: "P",
    GpuDisplayState.UNSEEN: "?",
    GpuDisplayState.AWAY: "z",
}
# Past this many, healthy nodes are drawn small and without their names.
DENSE_FROM = 150
# The nodes on one live page: those to look at, healthy ones and excluded ones.
_PAGE_SIZES = (200, 300, 300)
_PERIODS = ("60m", "24h", "7d", "30d", "90d")


class NodeFacts(Struct, frozen=True):
    """What a node's page shows besides its report and its history."""

    gpus: Sequence[GpuFacts] = ()
    marks: Sequence[str] = ()
    pool: str = ""
    driver: str = ""


def render_html(
    report: Report,
    refresh: float | None = None,
    chosen: NodeFilter | None = None,
    pools: Mapping[str, str] = {},
) -> str:
    """`pools` has the pool of each node that is in one."""
    chosen, order = NodeFilter() if chosen is None else chosen, list(State)
    nodes = [it for it in report.nodes if not chosen or chosen.admits(it, pools.get(it.name, ""))]
    included = [node for node in nodes if node.state is not State.EXCLUDED]
    troubled = [node for node in included if node.state is not State.OK or node.checks.degraded]
    troubled.sort(key=lambda node: order.index(node.state))
    healthy = [node for node in included if node.state is State.OK and not node.checks.degraded]
    groups = troubled, healthy, [node for node in nodes if node.state is State.EXCLUDED]
    # A saved report is one file, so it has all nodes.
    sizes = _PAGE_SIZES if refresh else (len(nodes) or 1,) * len(groups)
    pages = max(1, *(-(-len(it) // size) for it, size in zip(groups, sizes, strict=True)))
    page = min(chosen.page, pages)
    parts = [it[(page - 1) * size : page * size] for it, size in zip(groups, sizes, strict=True)]
    on_the_page = {node.name for part in parts for node in part}
    return _render(
        "report",
        refresh,
        report=report,
        matching=replace(report, nodes=tuple(nodes)),
        shown=replace(report, nodes=tuple(it for it in nodes if it.name in on_the_page)),
        page=page,
        pages=pages,
        query={name: it for name, it in asdict(chosen).items() if it},
        headline=summary.headline(report),
        caveat=summary.caveat(report),
        time=_time(report),
        troubled=parts[0],
        healthy=parts[1],
        all_troubled=len(troubled),
        all_healthy=len(healthy),
        filter=chosen,
        states=STATES,
        pools=sorted({*pools.values()}),
        all_codes=sorted({code for it in report.nodes for code in codes_of(it, with_notes=True)}),
    )


def render_history(
    answer: Answer, stamp: Stamps, refresh: float | None = None, pools: Sequence[str] = ()
) -> str:
    question = answer.question
    query = asdict(question) | {"since": f"{question.since:.0f}s"}
    return _render(
        "history",
        refresh,
        answer=answer,
        stamp=stamp,
        pools=pools,
        periods=dict.fromkeys((*_PERIODS, span(question.since))),
        link=urlencode({name: it for name, it in query.items() if it}),
    )


def render_node(
    name: str, report: Report, facts: NodeFacts, answer: Answer, stamp: Stamps, refresh: float
) -> str:
    node = next((it for it in report.nodes if it.name == name), None)
    state = node.state.value if node else "not in the fleet"
    return _render(
        "node",
        refresh,
        name=name,
        node=node,
        state=DEGRADED if node and node.state is State.OK and node.checks.degraded else state,
        facts=facts,
        time=_time(report),
        gpus=[*_gpus(node, facts.gpus)] if node else [],
        groups=summary.groups(replace(report, findings=(), nodes=(node,))) if node else [],
        results=_checks_by_result(node) if node else {},
        answer=answer,
        stamp=stamp,
    )


def _gpus(
    node: NodeReport, known: Sequence[GpuFacts]
) -> Iterator[tuple[GpuDisplayState, GpuFacts]]:
    shown = {it.uuid for it in node.devices}
    others = [it for it in known if it.uuid not in shown]
    for position, (state, device) in enumerate(summary.gpu_states(node)):
        if device:
            gpu = GpuFacts(device.uuid, device.index or "", model=device.model or "")
            yield state, gpu.completed(next(filter(gpu.is_same, known), gpu))
        else:
            yield state, next((it for it in others if it.index == str(position)), GpuFacts())


def _checks_by_result(node: NodeReport) -> dict[str, list[str]]:
    results = dict.fromkeys(node.checks.skipped, "not judged")
    results |= {it.check: it.severity.value for it in node.checks.found}
    by_result: dict[str, list[str]] = {}
    for name in dict.fromkeys((*reversed(results), *CHECKS)):
        by_result.setdefault(results.get(name, "nothing found, or off"), []).append(name)
    return by_result


def _time(report: Report) -> str:
    return f"{report.time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _render(page: str, refresh: float | None, /, **values: object) -> str:
    template = _environment().get_template(f"{page}.html.j2")
    return template.render(refresh=refresh and max(5, round(refresh)), **values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.globals.update(
        dense_from=DENSE_FROM,
        summary=summary,
        words=words,
        signs=SIGNS,
        steps=steps,
        counted=counted,
        span=span,
        codes=codes_of,
        charts_of=charts_of,
        version=__version__,
    )
    return environment


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
