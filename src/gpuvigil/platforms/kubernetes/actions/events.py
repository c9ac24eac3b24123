"""Posts the watch's events as Kubernetes Events, which `kubectl describe node` shows."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from gpuvigil.core.model.events import Event, EventType
from gpuvigil.core.model.ledger import Outcome
from gpuvigil.core.model.remediation import Step
from gpuvigil.core.text import clipped
from gpuvigil.platforms.kubernetes.client.api import OURS, Api, ApiError

log = logging.getLogger(__name__)

# A node has no namespace, so its Events go here.
_PATH = "/api/v1/namespaces/default/events"
_BACKLOG = 1000
_WARNINGS = (Outcome.FAILED, "taint", "cordon", Step.NEEDS_PERSON)


class NodeEvents:
    """Posts Events in the background. If too many are waiting, new ones are dropped."""

    def __init__(self, api: Api, uid_of: Callable[[str], str]) -> None:
        self._api = api
        self._uid_of = uid_of
        self._queue = asyncio.Queue[Event](_BACKLOG)

    def add(self, event: Event) -> None:
        if event.node:
            with suppress(asyncio.QueueFull):
                self._queue.put_nowait(event)

    async def run(self) -> None:
        complained = False
        while True:
            try:
                await self._post(await self._queue.get())
            except ApiError as error:
                if not complained:
                    log.warning("cannot post Events: %s", error.with_rule)
                complained = True

    async def send(self, events: Sequence[Event]) -> None:
        with suppress(ApiError):
            for event in events:
                await self._post(event)

    async def _post(self, event: Event) -> None:
        node = {"kind": "Node", "name": event.node or "", "uid": self._uid_of(event.node or "")}
        good = event.event in (EventType.CLEARED, EventType.ACTED) and event.action not in _WARNINGS
        body = event_body(
            {"generateName": "gpuvigil-"},
            node,
            "Normal" if good else "Warning",
            "Gpuvigil" + (event.action or event.event).title().replace("-", ""),
            f"{event.code}: {event.detail}",
        )
        await self._api.write("POST", _PATH, "events", body)


def event_body(
    name: Mapping[str, str], subject: Mapping[str, str], level: str, reason: str, message: str
) -> dict[str, object]:
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {
        "metadata": {**name, "labels": OURS},
        "involvedObject": {"apiVersion": "v1", **subject},
        "type": level,
        "reason": reason,
        "message": clipped(message, 1000),
        "source": {"component": "gpuvigil"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
