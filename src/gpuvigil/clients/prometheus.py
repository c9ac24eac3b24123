"""Queries Prometheus, or Thanos, Mimir, VictoriaMetrics or Google's service."""

from contextlib import suppress
from typing import Generic, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import Http, RequestError
from gpuvigil.core.text import clipped
from gpuvigil.formats.text import UnreadableError, unpack

Data = TypeVar("Data")


# Without the first, Thanos answers without the stores that it cannot reach. Without the second,
# VictoriaMetrics answers as of 30 s ago.
_EXTRAS = {"partial_response": "false", "nocache": "1"}


class PrometheusError(Exception):
    pass


class Series(Struct):
    metric: dict[str, str]
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class ScrapeTarget(Struct, rename="camel"):
    discovered_labels: dict[str, str] = {}
    labels: dict[str, str] = {}
    scrape_url: str = ""
    health: str = ""
    last_error: str = ""


class _Targets(Struct, rename="camel"):
    active_targets: list[ScrapeTarget] | None = None
    dropped_targets: list[ScrapeTarget] | None = None


class _Result(Struct):
    result: list[Series] | None


class _Envelope(Struct, Generic[Data], rename="camel"):
    data: Data
    warnings: list[str] = []
    is_partial: bool = False


class _Refusal(Struct):
    error: str


class Prometheus:
    """Every method raises PrometheusError."""

    def __init__(self, http: Http, url: str, access: Access) -> None:
        self.url = url
        self._http = http
        self._access = access
        self._extras = _EXTRAS

    async def query(self, expression: str) -> list[Series]:
        try:
            answer = await self._get(
                "query", {"query": expression, **self._extras}, _Envelope[_Result]
            )
        except PrometheusError as error:
            if not (self._extras and str(error).startswith("HTTP 400")):
                raise
            # A server may refuse parameters that it does not know.
            answer = await self._get("query", {"query": expression}, _Envelope[_Result])
            self._extras = {}
        if answer.warnings or answer.is_partial:
            cause = clipped(next(iter(answer.warnings), "a storage node is unreachable"), 200)
            raise PrometheusError(f"its answer is incomplete: {cause}")
        return answer.data.result or []

    async def metric_names(self) -> list[str]:
        return (await self._get("label/__name__/values", {}, _Envelope[list[str]])).data

    async def targets(self, state: str) -> list[ScrapeTarget]:
        """List the `active` or `dropped` targets. Only a server that scrapes has them."""
        data = (await self._get("targets", {"state": state}, _Envelope[_Targets])).data
        return (data.active_targets if state == "active" else data.dropped_targets) or []

    async def _get(self, path: str, parameters: dict[str, str], shape: type[Data]) -> Data:
        url = f"{self.url}/api/v1/{path}?{urlencode(parameters)}".removesuffix("?")
        try:
            reply = await self._http.request(url, self._access)
            body = unpack(reply.body)
            if reply.status == 200:
                return msgspec.json.decode(body, type=shape)
        except (RequestError, UnreadableError) as error:
            raise PrometheusError(str(error)) from None
        except (msgspec.DecodeError, UnicodeError):
            raise PrometheusError("its answer is not from the Prometheus query API") from None
        detail = ""
        if reply.status not in (401, 403):
            with suppress(msgspec.DecodeError, UnicodeError):
                detail = f": {clipped(msgspec.json.decode(body, type=_Refusal).error, 200)}"
        raise PrometheusError(f"HTTP {reply.status}{detail}")
