"""Asks the kubelet which pods use which devices. It is imported only if pod labels are on."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.encoding.base import CodecBase

from gpuvigil.formats.pod_resources import Allocation, read_allocations

log = logging.getLogger(__name__)

_METHOD = "/v1.PodResourcesLister/List"
_TIMEOUT = 10.0
_LONGEST_PAUSE = 5.0
# Keep the labels while a kubelet restarts, but not if it stays unreachable.
_TRIES_BEFORE_FORGETTING = 3


class _Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


async def follow_pods(
    socket: Path, interval: float, tell: Callable[[Sequence[Allocation]], None]
) -> None:
    failures = 0
    while True:
        try:
            tell(await _list(socket))
            failures = 0
        # grpclib fails in undocumented ways, such as an AttributeError when the peer hangs up.
        except Exception as error:
            failures += 1
            if failures == 1:
                log.warning("no pod labels from the kubelet at %s: %r", socket, error)
            if failures >= _TRIES_BEFORE_FORGETTING:
                tell(())
        await asyncio.sleep(min(interval, _LONGEST_PAUSE))


async def _list(socket: Path) -> list[Allocation]:
    with closing(Channel(path=str(socket), codec=_Bytes())) as channel:
        async with asyncio.timeout(_TIMEOUT):
            return read_allocations(await UnaryUnaryMethod(channel, _METHOD, bytes, bytes)(b""))
