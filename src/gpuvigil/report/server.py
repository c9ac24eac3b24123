"""The watch's HTTP routes. All of them only read."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace
from prometheus_client import generate_latest

from gpuvigil.core.errors import InputError
from gpuvigil.core.history import query
from gpuvigil.core.history.stored import History
from gpuvigil.core.monitoring.report import Report
from gpuvigil.formats.duration import parse_duration
from gpuvigil.formats.text import printable
from gpuvigil.node.server import Request, Response, refusal
from gpuvigil.report.access import is_trusted
from gpuvigil.report.history.data import history_csv, history_json
from gpuvigil.report.html import NodeFacts, render_history, render_html, render_node
from gpuvigil.report.json import render_json
from gpuvigil.report.metrics import WatchMetrics
from gpuvigil.report.node_filter import NodeFilter
from gpuvigil.report.runbook import render_runbook
from gpuvigil.report.times import Stamps

_STOPPED = Response(503, [b"the sweeps have stopped\n"])
_HOW_TO_SEE_MORE = (
    "Workloads and serial numbers are shown only to localhost, as with `kubectl port-forward`, or "
    "with the token in the watch's --history-token-file."
)


@dataclass(frozen=True)
class WatchRoutes:
    report: Callable[[], Report]
    metrics: Callable[[], WatchMetrics]
    history: Callable[[], Awaitable[History]]
    node_facts: Callable[[str], NodeFacts]
    pools: Callable[[], Mapping[str, str]]
    """The pool of each node that is in one."""
    is_alive: Callable[[], bool]
    clock: Callable[[], float]
    token: Callable[[], bytes | None]
    refresh: float

    async def answer(self, request: Request) -> Response:
        if request.method not in ("GET", "HEAD"):
            return refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        path, _, text = request.target.partition("?")
        try:
            return await self._route(request, path, dict(parse_qsl(text)))
        except InputError as error:
            return _text(HTTPStatus.BAD_REQUEST, str(error))

    async def _route(self, request: Request, path: str, asked: dict[str, str]) -> Response:
        match path:
            case "/":
                chosen = msgspec.convert(asked, NodeFilter)
                return _page(
                    "text/html", render_html(self.report(), self.refresh, chosen, self.pools())
                )
            case "/node":
                return await self._node(asked.get("name", ""), is_trusted(request, self.token()))
            case "/history":
                return await self._history(asked, is_trusted(request, self.token()))
            case "/login":
                return self._login(request)
            case "/live.js":
                script = Path(__file__).with_name("pages") / "live.js"
                return _page("text/javascript", script.read_text("utf-8"))
            case "/report":
                return _page("application/json", render_json(self.report()))
            case "/runbook":
                return _page("text/html", render_runbook())
            case "/metrics":
                return _page("text/plain; version=0.0.4", generate_latest(self.metrics()).decode())
            case "/healthz":
                return Response(200, [b"ok\n"]) if self.is_alive() else _STOPPED
        return refusal(HTTPStatus.NOT_FOUND)

    async def _node(self, name: str, is_allowed: bool) -> Response:
        report, facts = self.report(), self.node_facts(name)
        history = await self._visible_history(is_allowed)
        if all(it.name != name for it in report.nodes) and name not in history.nodes:
            return _text(HTTPStatus.NOT_FOUND, f"there is no node named {name}")
        if not is_allowed:
            facts = replace(facts, gpus=[replace(it, serial="") for it in facts.gpus])
        answer = query.answer(history, query.Question(node=name), self.clock())
        page = render_node(name, report, facts, answer, self._stamps(), self.refresh)
        return _page("text/html", page)

    async def _history(self, asked: Mapping[str, str], is_allowed: bool) -> Response:
        if "workload" in asked and not is_allowed:
            return _text(HTTPStatus.FORBIDDEN, _HOW_TO_SEE_MORE)
        since = parse_duration(asked["since"]) if "since" in asked else query.Question().since
        question = query.Question(since, *map(asked.get, ("node", "pool", "workload")))
        history = await self._visible_history(is_allowed)
        query.check_names(history, question)
        answer, stamp = query.answer(history, question, self.clock()), self._stamps()
        match asked.get("format", "json"):
            case "json":
                return _page("application/json", history_json(answer, stamp))
            case "csv":
                return _page("text/csv", history_csv(answer, stamp))
            case "html":
                pools = sorted({*self.pools().values()})
                return _page("text/html", render_history(answer, stamp, self.refresh, pools))
        raise InputError("the format must be json, csv or html")

    def _login(self, request: Request) -> Response:
        if is_trusted(request, token := self.token()):
            return Response(HTTPStatus.SEE_OTHER, headers={"Location": "history?format=html"})
        if not token:
            return _text(HTTPStatus.FORBIDDEN, f"This watch has no token. {_HOW_TO_SEE_MORE}")
        text = "Give any user name, and the token as the password."
        return _text(HTTPStatus.UNAUTHORIZED, text, {"WWW-Authenticate": 'Basic realm="gpuvigil"'})

    async def _visible_history(self, is_allowed: bool) -> History:
        history = await self.history()
        return history if is_allowed else history.redacted()

    def _stamps(self) -> Stamps:
        return Stamps(time.time() - self.clock())


def _text(status: HTTPStatus, text: str, headers: Mapping[str, str] = {}) -> Response:
    page = _page("text/plain", f"{printable(text)}\n")
    return Response(status, page.body, {**page.headers, **headers})


def _page(kind: str, text: str) -> Response:
    headers = {
        "Content-Type": f"{kind}; charset=utf-8",
        "X-Content-Type-Options": "nosniff",
        # What a page shows depends on who asks.
        "Cache-Control": "no-store",
    }
    return Response(200, [text.encode(errors="replace")], headers)
