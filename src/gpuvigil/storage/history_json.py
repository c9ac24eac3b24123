"""Stores the history in compressed JSON documents, each of which fits in a ConfigMap.

An incident stays in one part for its whole life, so a crash between two writes cannot double it.
"""

import gzip

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.incident_log import IncidentLog
from gpuvigil.core.history.stored import VERSION, Head, History
from gpuvigil.core.interfaces import Store
from gpuvigil.storage.documents import load_document
from gpuvigil.storage.ledger_json import MAX_BYTES

HEAD = "history.json.gz"
PARTS = tuple(f"history-{number}.json.gz" for number in range(4))


class _Part(Struct):
    version: int
    incidents: list[Incident]


async def load_head(store: Store) -> Head | None:
    """Return None if no watch has written a history. Raises PlatformError."""
    return await load_document(store, HEAD, Head, VERSION)


async def load_history(store: Store, now: float, is_for_writing: bool = False) -> History:
    """Read what can be read. For writing it raises PlatformError, to overwrite nothing."""
    problems, incidents, head = [], [], None
    for number, name in enumerate((HEAD, *PARTS), -1):
        try:
            if name == HEAD:
                head = await load_head(store)
            elif part := await load_document(store, name, _Part, VERSION):
                incidents += part.incidents
            elif head and number in head.parts:
                problems.append(f"{name} was deleted, so some incidents are lost")
        except PlatformError as error:
            if is_for_writing:
                raise
            problems.append(str(error))
    if incidents and not (head or problems):
        problems.append(f"{HEAD} was deleted, so the availability is lost")
    if head and problems:
        head = replace(head, complete_since=now, faults_complete_since=now)
    return History(head, tuple(incidents), tuple(dict.fromkeys(problems)))


def packed_head(head: Head) -> bytes:
    """If it is too large, its timeline loses the oldest changes. Raises PlatformError."""
    while len(data := _packed(head)) > MAX_BYTES:
        if not head.timeline.forget_oldest():
            raise PlatformError(f"cannot write {HEAD}: the fleet has too many nodes")
    return data


def packed_part(log: IncidentLog, part: int) -> bytes:
    """If it is too large, the log loses its oldest incidents. Raises PlatformError."""
    while True:
        own = [it for number, it in log.incidents.items() if part_of(number) == part]
        if len(data := _packed(_Part(VERSION, own))) <= MAX_BYTES:
            return data
        before = len(log.incidents)
        log.remove_oldest(before // 10 + 1)
        if len(log.incidents) == before:
            raise PlatformError(f"cannot write {PARTS[part]}: too many incidents are open")


def part_of(number: int) -> int:
    return number % len(PARTS)


def _packed(document: Struct) -> bytes:
    return gzip.compress(msgspec.json.encode(document), 3)
