"""The watch's HTTP routes. All of them only read."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace
from prometheus_client import generate_latest

from gpuvigil.core.errors import InputError
from gpuvigil.core.history import query
from gpuvigil.core.history.stored import History
from gpuvigil.formats.duration import parse_duration
from gpuvigil.formats.text import printable
from gpuvigil.node.server import Request, Response, refusal
from gpuvigil.report.access import is_trusted
from gpuvigil.report.cached_page import CachedPage
from gpuvigil.report.history.data import history_csv, history_json
from gpuvigil.report.html import NodeFacts, render_history, render_html, render_node
from gpuvigil.report.json import json_pieces
from gpuvigil.report.node_filter import NodeFilter
from gpuvigil.report.runbook import render_runbook
from gpuvigil.report.snapshots import FleetSnapshot, PageCache
from gpuvigil.report.times import Stamps

_Render = Callable[[], CachedPage]

_STOPPED = Response(503, [b"the sweeps have stopped\n"])
_HOW_TO_SEE_MORE = (
    "Workloads and serial numbers are shown only to localhost, as with `kubectl port-forward`, or "
    "with the token in the watch's --history-token-file."
)


@dataclass(frozen=True)
class WatchRoutes:
    cache: PageCache
    history: Callable[[], Awaitable[History]]
    node_facts: Callable[[str], NodeFacts]
    is_alive: Callable[[], bool]
    clock: Callable[[], float]
    token: Callable[[], bytes | None]
    refresh: float

    async def answer(self, request: Request) -> Response:
        if request.method not in ("GET", "HEAD"):
            return refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        path, _, text = request.target.partition("?")
        if path == "/healthz":
            return Response(200, [b"ok\n"]) if self.is_alive() else _STOPPED
        if path == "/login":
            return self._login(request)
        try:
            page = await self._page(request, path, dict(parse_qsl(text)))
        except InputError as error:
            page = _text(HTTPStatus.BAD_REQUEST, str(error))
        return page.response(request) if page else refusal(HTTPStatus.NOT_FOUND)

    async def _page(self, request: Request, path: str, asked: dict[str, str]) -> CachedPage | None:
        match path:
            case "/":
                chosen = _node_filter(asked)
                return await self.cache.get(chosen, partial(self._fleet, chosen))
            case "/node" | "/history":
                is_allowed = is_trusted(request, self.token())
                prepare = partial(
                    self._node if path == "/node" else self._history, asked, is_allowed
                )
                return await self.cache.get((path, is_allowed, *asked.items()), prepare)
            case "/report":
                return await self.cache.get(path, _report)
            case "/metrics":
                return await self.cache.get(path, _metrics, is_urgent=True)
            case "/live.js" | "/runbook":
                return await asyncio.to_thread(_fixed_page, path)
        return None

    async def _fleet(self, chosen: NodeFilter, snapshot: FleetSnapshot) -> _Render:
        return lambda: _html(render_html(snapshot.report, self.refresh, chosen, snapshot.pools))

    async def _node(
        self, asked: Mapping[str, str], is_allowed: bool, snapshot: FleetSnapshot
    ) -> _Render:
        name, report = asked.get("name", ""), snapshot.report
        facts, whole = self.node_facts(name), await self.history()
        if not is_allowed:
            facts = replace(facts, gpus=[replace(it, serial="") for it in facts.gpus])

        def render() -> CachedPage:
            history = whole if is_allowed else whole.redacted()
            if all(it.name != name for it in report.nodes) and name not in history.nodes:
                return _text(HTTPStatus.NOT_FOUND, f"there is no node named {name}")
            answer = query.answer(history, query.Question(node=name), self.clock())
            return _html(render_node(name, report, facts, answer, self._stamps(), self.refresh))

        return render

    async def _history(
        self, asked: Mapping[str, str], is_allowed: bool, snapshot: FleetSnapshot
    ) -> _Render:
        if "workload" in asked and not is_allowed:
            return partial(_text, HTTPStatus.FORBIDDEN, _HOW_TO_SEE_MORE)
        since = parse_duration(asked["since"]) if "since" in asked else query.Question().since
        question = query.Question(since, *map(asked.get, ("node", "pool", "workload")))
        whole, now = await self.history(), self.clock()

        def render() -> CachedPage:
            history = whole if is_allowed else whole.redacted()
            query.check_names(history, question)
            answer, stamp = query.answer(history, question, now), self._stamps()
            match asked.get("format", "json"):
                case "json":
                    return CachedPage.of("application/json", [history_json(answer, stamp)])
                case "csv":
                    return CachedPage.of("text/csv", [history_csv(answer, stamp)])
                case "html":
                    pools = sorted({*snapshot.pools.values()})
                    return _html(render_history(answer, stamp, self.refresh, pools))
            raise InputError("the format must be json, csv or html")

        return render

    def _login(self, request: Request) -> Response:
        if is_trusted(request, token := self.token()):
            return Response(HTTPStatus.SEE_OTHER, headers={"Location": "history?format=html"})
        if not token:
            text = f"This watch has no token. {_HOW_TO_SEE_MORE}"
            return _text(HTTPStatus.FORBIDDEN, text).response(request)
        page = _text(HTTPStatus.UNAUTHORIZED, "Give any user name, and the token as the password.")
        headers = {**page.headers, "WWW-Authenticate": 'Basic realm="gpuvigil"'}
        return dataclasses.replace(page, headers=headers).response(request)

    def _stamps(self) -> Stamps:
        return Stamps(time.time() - self.clock())


async def _report(snapshot: FleetSnapshot) -> _Render:
    return partial(CachedPage.of, "application/json", json_pieces(snapshot.report))


async def _metrics(snapshot: FleetSnapshot) -> _Render:
    kind = "text/plain; version=0.0.4"
    return lambda: CachedPage.of(kind, [generate_latest(snapshot.metrics).decode()])


@cache
def _fixed_page(path: str) -> CachedPage:
    if path == "/runbook":
        return _html(render_runbook())
    script = Path(__file__).with_name("pages") / "live.js"
    return CachedPage.of("text/javascript", [script.read_text("utf-8")])


def _node_filter(asked: Mapping[str, str]) -> NodeFilter:
    try:
        return msgspec.convert(asked, NodeFilter, strict=False)
    except msgspec.ValidationError:
        raise InputError("the page must be a number from 1") from None


def _html(text: str) -> CachedPage:
    return CachedPage.of("text/html", [text])


def _text(status: HTTPStatus, text: str) -> CachedPage:
    return CachedPage.of("text/plain", [f"{printable(text)}\n"], status)
