"""The watch's HTTP server. All of its routes only read."""

from collections.abc import Callable
from http import HTTPStatus

from prometheus_client import generate_latest

from gpuvigil.node.server import Request, Response, Server, refusal
from gpuvigil.report.html import render_html
from gpuvigil.report.json import render_json
from gpuvigil.report.metrics import WatchMetrics
from gpuvigil.report.runbook import render_runbook


def watch_server(
    readings: Callable[[], WatchMetrics], is_alive: Callable[[], bool], refresh: float
) -> Server:
    async def answer(request: Request) -> Response:
        if request.method not in ("GET", "HEAD"):
            return refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        match request.target.partition("?")[0]:
            case "/":
                return _page("text/html", render_html(readings().report, refresh))
            case "/report":
                return _page("application/json", render_json(readings().report))
            case "/runbook":
                return _page("text/html", render_runbook())
            case "/metrics":
                return _page("text/plain; version=0.0.4", generate_latest(readings()).decode())
            case "/healthz" if is_alive():
                return Response(200, [b"ok\n"])
            case "/healthz":
                return Response(503, [b"the sweeps have stopped\n"])
        return refusal(HTTPStatus.NOT_FOUND)

    return Server(answer)


def _page(kind: str, text: str) -> Response:
    body = text.encode(errors="replace")
    return Response(200, [body], {"Content-Type": f"{kind}; charset=utf-8"})
