"""Keeps a list of Kubernetes objects up to date: it lists them once, then watches."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from gpuvigil.core.model.findings import Finding
from gpuvigil.formats.kubernetes.meta import Metadata
from gpuvigil.platforms.kubernetes.client.api import Api, ApiError
from gpuvigil.platforms.kubernetes.discovery.listing import Collection

log = logging.getLogger(__name__)

Kept = TypeVar("Kept")

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 15.0


class _Event(Struct):
    type: str
    object: Raw


class _Head(Struct):
    metadata: Metadata = Metadata()
    code: int = 0
    message: str = ""


class Informer(Generic[Kept]):
    """`locate` returns the collection, or None if the cluster does not have that kind.

    Each watch ends after `window` seconds. A connection can die without an error, so a watch that
    lasts much longer is treated as broken.
    """

    def __init__(
        self, api: Api, locate: Callable[[], Awaitable[Collection[Kept] | None]], window: float
    ) -> None:
        self.items: dict[str, Kept] | None = None
        """The objects by UID. They keep their last state while the server is unreachable."""
        self.error: ApiError | None = None
        """Why the latest list failed."""
        self.tried = asyncio.Event()
        self._api = api
        self._locate = locate
        self._window = window
        self._version = ""
        self._backoff = _FIRST_BACKOFF

    @property
    def trouble(self) -> Finding | None:
        return self.error.finding if self.error else None

    async def run(self) -> None:
        said = False
        while True:
            try:
                await self._list_and_watch()
            except ApiError as error:
                # Report only a failed list. A broken watch is followed by a new list.
                if not self._version:
                    self.error = error
                    self.tried.set()
                elif error.status == 403 and not said:
                    log.warning("cannot watch, so lists are repeated instead: %s", error.with_rule)
                    said = True
                self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF, self._window)
                await asyncio.sleep(self._backoff)

    async def _list_and_watch(self) -> None:
        self._version = ""
        collection = await self._locate()
        self.items, self._version = await collection.by_uid(self._api) if collection else ({}, "")
        self.error = None
        self.tried.set()
        if not collection:
            return await asyncio.sleep(5 * self._window)
        while True:
            await self._watch(collection)
            self._backoff = _FIRST_BACKOFF
            await asyncio.sleep(0.1)

    async def _watch(self, collection: Collection[Kept]) -> None:
        permission = msgspec.structs.replace(collection.permission, verb="watch")

        def apply(line: bytes) -> None:
            try:
                event = msgspec.json.decode(line, type=_Event)
                head = msgspec.json.decode(event.object, type=_Head)
                if event.type == "ERROR":
                    raise ApiError(head.code, head.message, permission)
                changed = event.type in ("ADDED", "MODIFIED")
                item: Any = (
                    msgspec.json.decode(event.object, type=collection.shape) if changed else None
                )
            except msgspec.DecodeError as error:
                raise ApiError(None, f"a watch event cannot be read: {error}", permission) from None
            assert self.items is not None
            if item and (kept := collection.keep(item)) is not None:
                self.items[head.metadata.uid] = kept
            else:
                self.items.pop(head.metadata.uid, None)
            self._version = head.metadata.resource_version

        query = {**collection.query, "resourceVersion": self._version}
        await self._api.watch(collection.path, permission, query, self._window, apply)
