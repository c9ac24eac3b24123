"""Renders the report as one HTML file, with no script and no external resources."""

from datetime import UTC

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpuvigil import __version__
from gpuvigil.core.model.findings import Kind
from gpuvigil.core.model.inventory import State
from gpuvigil.core.monitoring.report import NodeReport, Report
from gpuvigil.core.text import counted
from gpuvigil.formats.text import printable
from gpuvigil.report import summary
from gpuvigil.report.steps import steps
from gpuvigil.report.summary import GpuDisplayState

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


def render_html(report: Report, refresh: float | None = None) -> str:
    """With `refresh`, the page reloads itself after that many seconds."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    order = list(State)
    included = [node for node in report.nodes if node.state is not State.EXCLUDED]
    troubled = [node for node in included if node.state is not State.OK or node.checks.degraded]
    healthy = [node for node in included if node.state is State.OK and not node.checks.degraded]
    return environment.get_template("report.html.j2").render(
        report=report,
        time=f"{report.time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
        troubled=sorted(troubled, key=lambda node: order.index(node.state)),
        healthy=healthy,
        dense_from=DENSE_FROM,
        summary=summary,
        signs=SIGNS,
        steps=steps,
        counted=counted,
        codes=_codes,
        version=__version__,
        refresh=refresh and max(5, round(refresh)),
    )


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _codes(node: NodeReport) -> list[str]:
    codes = (it.code.value for it in node.findings if it.kind is not Kind.NOTE)
    return list(dict.fromkeys((*codes, *(it.check for it in node.checks.degraded))))
