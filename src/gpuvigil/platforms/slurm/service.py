"""Samples the exporters behind a Service, which sends each connection to any one of them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.findings import Code, Finding, Kind
from gpuvigil.core.model.scrape import Failure, Page
from gpuvigil.core.text import counted

LONGEST_REQUEST = 5.0
LONGEST_ROUND = 60.0
SEE_EACH_NODE = (
    "A Service sends each request to one Ready pod, so some exporters were not seen. Check that "
    "each node has a Ready pod: `kubectl get pods -A -l app=nvidia-dcgm-exporter -o wide`. If "
    "each has, use one of these to reach every pod: a headless Service as `--exporter-url`, or "
    "`--prometheus`, or `--platform slurm --kubeconfig FILE`."
)
_NAME_THE_SERVICE = (
    "The exporters may be behind another Service. Find it with `kubectl get services -A -l "
    "app=nvidia-dcgm-exporter`, and give it as `--exporter-url`. With `internalTrafficPolicy: "
    "Local`, a Service answers only on GPU nodes."
)
_FIND_THE_EMPTY_ONE = (
    "An empty or failed answer does not name its node. To find the node and the cause, give a "
    "headless Service as `--exporter-url`, or give `--platform slurm --kubeconfig FILE`."
)
_AT_A_TIME = 8
# If connections are spread evenly, the chance of missing an exporter is about 1 in e**14.
_TRIES_FOR_EACH = 14


class Answer(Struct, frozen=True):
    result: Page | Failure
    host: str = ""

    @property
    def uuids(self) -> frozenset[str]:
        gpus = self.result.gpus if isinstance(self.result, Page) else {}
        return frozenset(uuid for uuid, gpu in gpus.items() if gpu.values)


class Endpoint(Struct, frozen=True):
    """One exporter, identified by its GPUs."""

    url: str
    host: str
    uuids: frozenset[str]


@dataclass
class Round:
    """The answers that a Service has given in one round of requests."""

    url: str
    backends: list[Endpoint] = field(default_factory=list)
    no_metrics: list[Page | Failure] = field(default_factory=list)
    answers: int = 0
    _since_last_new: int = 0
    _positions: dict[str, int] = field(default_factory=dict)

    @property
    def is_exhausted(self) -> bool:
        return self._since_last_new >= _patience(len(self.backends))

    @property
    def has_an_exporter(self) -> bool:
        """Whether any answer came from a GPU exporter, and not from another program."""
        pages = (it for it in self.no_metrics if isinstance(it, Page))
        return bool(self.backends) or any(
            it.other_dcgm_rows or it.gpus or it.xid_only or it.agent or not it.foreign_rows
            for it in pages
        )

    def note(self, answer: Answer) -> None:
        self.answers += 1
        self._since_last_new += 1
        if not (uuids := answer.uuids):
            self.no_metrics.append(answer.result)
            return
        position = next(
            (self._positions[it] for it in uuids if it in self._positions), len(self.backends)
        )
        if position == len(self.backends):
            self.backends.append(Endpoint(self.url, answer.host, uuids))
            self._since_last_new = 0
        known = self.backends[position]
        self.backends[position] = replace(known, uuids=known.uuids | uuids)
        self._positions |= dict.fromkeys(uuids, position)

    def trouble(self) -> Finding | None:
        if not self.no_metrics:
            return None
        reasons = Counter(map(_reason, self.no_metrics))
        if not self.has_an_exporter:
            code, reason = reasons.most_common(1)[0][0]
            is_foreign = code in (Code.EXPORTER_EMPTY, Code.NOT_METRICS)
            return Finding(
                Code.NOT_METRICS if is_foreign else Code.NO_ACCESS,
                f"{self.url} gives no DCGM metrics: {reason}",
                _NAME_THE_SERVICE,
            )
        code, reason = max(reasons, key=lambda it: (it[0].kind is Kind.MONITORING, reasons[it]))
        share = f"{reasons[code, reason]:,} of {counted(self.answers, 'answer')}"
        return Finding(code, f"{share} of {self.url}: {reason}", _FIND_THE_EMPTY_ONE)


class Service:
    def __init__(
        self, url: str, ask: Callable[[str], Awaitable[Answer]], settle_time: float
    ) -> None:
        """`ask` must make a new connection each time."""
        self.url = url
        self._ask = ask
        self._settle_time = settle_time
        self._slots = asyncio.Semaphore(_AT_A_TIME)
        self._waiting: dict[asyncio.Future[Page | Failure], Set[str]] = {}
        self._asked = self._backends = 0

    async def sample_all(self) -> Round:
        """Ask until no new exporter appears.

        Empty answers count only if a second round has them too.
        """
        found = await self._round()
        if found.no_metrics and found.has_an_exporter:
            await asyncio.sleep(self._settle_time)
            found = await self._round()
        self._backends = len(found.backends)
        return found

    async def page_of(self, uuids: Set[str]) -> Page | Failure:
        """Ask until the exporter of these GPUs answers. Each answer is shared with all who wait."""
        loop = asyncio.get_running_loop()
        page: asyncio.Future[Page | Failure] = loop.create_future()
        last, deadline = self._asked + _patience(self._backends), loop.time() + LONGEST_ROUND
        self._waiting[page] = uuids
        try:
            while not page.done() and self._asked < last and loop.time() < deadline:
                async with self._slots:
                    await self._ask_for_those_waiting()
        finally:
            del self._waiting[page]
        gone = Failure(Code.SAMPLED_ONLY, f"it no longer answers through {self.url}", SEE_EACH_NODE)
        return page.result() if page.done() else gone

    async def _ask_for_those_waiting(self) -> None:
        # Give a page only to those who waited before it was requested. An older page could look
        # frozen.
        waiting = {page: uuids for page, uuids in self._waiting.items() if not page.done()}
        if not waiting:
            return
        answer = await self._ask(self.url)
        self._asked, told = self._asked + 1, answer.uuids
        for page, uuids in waiting.items():
            if not page.done() and not told.isdisjoint(uuids):
                page.set_result(answer.result)

    async def _round(self) -> Round:
        now, found = asyncio.get_running_loop().time, Round(self.url)
        deadline = now() + LONGEST_ROUND

        async def keep_asking() -> None:
            while not found.is_exhausted and now() < deadline:
                found.note(await self._ask(self.url))

        for answer in await asyncio.gather(*(self._ask(self.url) for _ in range(_AT_A_TIME))):
            found.note(answer)
        if found.has_an_exporter:
            await asyncio.gather(*(keep_asking() for _ in range(_AT_A_TIME)))
        return found


def _patience(backends: int) -> int:
    return _TRIES_FOR_EACH * (backends + 2)


def _reason(result: Page | Failure) -> tuple[Code, str]:
    if isinstance(result, Failure):
        return result.code, result.reason
    return Code.EXPORTER_EMPTY, "the page has no GPU on it"
