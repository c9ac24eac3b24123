"""Sends a watch's events to each --notify URL: in groups, with retries, and in the background."""

import asyncio
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from gpuvigil.clients.files import read_text
from gpuvigil.clients.notify import Destination
from gpuvigil.config.fleet import WatchConfig
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.events import Event
from gpuvigil.formats.text import BLANKS
from gpuvigil.report.notification import is_worth_sending, notification

log = logging.getLogger(__name__)

# A message is sent when no event has come for _QUIET seconds, or the first has waited too long.
_QUIET, _LONGEST_GATHERING = 3.0, 30.0
_FIRST_RETRY, _LONGEST_RETRY = 2.0, 300.0
_COMMENT = re.compile(r"(^|\s)#.*")
_MOST_WAITING = 50_000
# After a message, the next waits this long. Each further one in a row waits twice as long.
_FIRST_GAP, _LONGEST_GAP = 2.0, 60.0


class Sender(Protocol):
    title: str
    longest_body: int

    async def send(self, title: str, body: str, level: str) -> bool: ...


def destinations(config: WatchConfig) -> list[Destination]:
    """Raises InputError."""
    urls = list(config.notify)
    if config.notify_file:
        text = _COMMENT.sub("", read_text(config.notify_file))
        if not (in_file := [url for line in text.splitlines() if (url := line.strip(BLANKS))]):
            raise InputError(f"--notify-file: {config.notify_file} has no URL")
        urls += in_file
    return [Destination(url, number) for number, url in enumerate(dict.fromkeys(urls), 1)]


class Notifier:
    """The queue of one destination, so that a slow one does not delay the others."""

    def __init__(
        self,
        sender: Sender,
        host_of: Callable[[str], str],
        flags: Sequence[str],
        totals: Counter[str],
    ) -> None:
        self.is_failing = False
        self._sender, self._host_of, self._flags, self._totals = sender, host_of, flags, totals
        self._waiting = deque[Event](maxlen=_MOST_WAITING)
        self._dropped = 0
        self._arrived = asyncio.Event()

    def add(self, event: Event) -> None:
        if is_worth_sending(event):
            self._dropped += len(self._waiting) == _MOST_WAITING
            self._waiting.append(event)
            self._arrived.set()

    async def run(self) -> None:
        gap = _FIRST_GAP
        while True:
            if not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
                gap = _FIRST_GAP
            await self._gather()
            await self._deliver()
            await asyncio.sleep(gap)
            gap = min(2 * gap, _LONGEST_GAP)

    async def _gather(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_GATHERING):
                while True:
                    self._arrived.clear()
                    await asyncio.wait_for(self._arrived.wait(), _QUIET)

    async def _deliver(self) -> None:
        """Send all that waits. Events that arrive between two tries join the message."""
        sender, pause = self._sender, _FIRST_RETRY
        batch, dropped = deque[Event](), 0
        while True:
            batch += self._waiting
            self._waiting.clear()
            dropped, self._dropped = dropped + self._dropped, 0
            while len(batch) > _MOST_WAITING:
                batch.popleft()
                dropped += 1
            message = notification(
                [*batch], dropped, self._host_of, self._flags, sender.longest_body
            )
            is_sent = await sender.send(message.title, message.body, message.level)
            self._totals["sent" if is_sent else "failed"] += 1
            if is_sent == self.is_failing:
                words = "works again" if is_sent else "did not take a message; it is sent again"
                log.warning("--notify: %s %s", sender.title, words)
            self.is_failing = not is_sent
            if is_sent:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY)
